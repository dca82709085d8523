"""Batched inference over a list of samples, with texts grouped by length."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch

from sslwm.encoders.protocol import Encoder, Outputs
from sslwm.training.runtime import Runtime

# A batch's capacity, where an image costs 1. Larger image batches are slower on a CPU.
_MAX_BATCH_COST = 16
_CHARACTERS_PER_UNIT_COST = 400
_MIN_TEXT_COST = 1 / 16
# Limits padding: the ratio of the highest to the lowest cost in one batch.
_MAX_COST_RATIO = 1.5


@torch.no_grad()
def encode_batched(encoder: Encoder, samples: Sequence[Any], runtime: Runtime) -> Outputs:
    """Return each encoder output as a float32 CPU tensor (samples, feature_size), in the input order."""
    costs = [
        max(len(sample) / _CHARACTERS_PER_UNIT_COST, _MIN_TEXT_COST) if isinstance(sample, str) else 1
        for sample in samples
    ]
    batches = group_by_cost(costs, min(_MAX_BATCH_COST, runtime.batch_size))
    with runtime.autocast():
        outputs = [encoder(encoder.prepare([samples[index] for index in batch])) for batch in batches]
    inverse_order = torch.tensor(list(chain(*batches))).argsort()
    return {
        name: torch.cat([output[name].float().cpu() for output in outputs])[inverse_order]
        for name in outputs[0]
    }


def group_by_cost(costs: Sequence[float], capacity: int) -> list[list[int]]:
    """Split the indices of `costs` into batches of similar cost, whose padded total is at most `capacity`."""
    batches: list[list[int]] = [[]]
    for index in sorted(range(len(costs)), key=costs.__getitem__):
        batch, cost = batches[-1], costs[index]
        if batch and ((len(batch) + 1) * cost > capacity or cost > _MAX_COST_RATIO * costs[batch[0]]):
            batches.append([])
        batches[-1].append(index)
    return batches
