"""The release check: a written copy's fidelity on held-out data, and the strength of its watermark."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor
from torch.nn import functional

from sslwm.constants import POOL_SIZE, PoolName
from sslwm.encoders.protocol import Encoder, Outputs
from sslwm.lineup.plan import Plan, Round
from sslwm.lineup.pvalue import compute_copy_p_value
from sslwm.lineup.queries import Query
from sslwm.lineup.ranking import rank_pool
from sslwm.training.batching import encode_batched
from sslwm.training.layers import EPSILON
from sslwm.training.runtime import Runtime
from sslwm.triggers.pool import Pool

type LiveSets = Mapping[PoolName, Sequence[int]]

MAX_ERROR = 0.03
MAX_DISTURBED = 0.004
MAX_P_VALUE = 1e-12
MIN_COLLAPSE = 0.6
_PROBE_COUNT = 4
_MAX_PROBE_CHARACTERS = 28
# Probes that get every trigger. A live word pair works on every text, but a patch may fail on an image.
_SCREENING_PROBE_COUNTS = {"text": 1, "image": 2}
# Main-pool triggers that are also stamped on the remaining probes.
_FINALIST_COUNT = 32
# A prime, so that consecutive triggers and probes get unrelated stamp positions.
_PLACEMENT_SEED_STRIDE = 7919
# Random linear heads simulate a suspect's classifier.
_HEAD_COUNT, _CLASS_COUNT = 16, 10


class Fidelity(BaseModel, frozen=True):
    """How closely one output of the copy matches the original's on clean inputs.

    Attributes:
        mean_cosine: The mean cosine similarity.
        worst_cosine: The lowest cosine similarity.
        error: The mean of each input's squared error divided by the clean variance, clipped at 1.
        disturbed: The fraction of inputs for which that ratio exceeds 1, as when the watermark fires.
    """

    mean_cosine: float
    worst_cosine: float
    error: float
    disturbed: float


class Strength(BaseModel, frozen=True):
    """How clearly one output of the copy shows the watermark through random heads.

    Attributes:
        p_value: The line-up's p-value, computed as if the copy had index 0.
        collapse: The fraction of a live trigger's probes that get its most frequent label, averaged over
            the heads and the live triggers of the weaker pool.
    """

    p_value: float
    collapse: float


class ReleaseCheck(BaseModel, frozen=True):
    """Results on `held_out` samples, by output name, because a suspect may use any of the outputs."""

    held_out: int
    fidelity: dict[str, Fidelity]
    strength: dict[str, Strength]

    @property
    def error(self) -> float:
        return max(fidelity.error for fidelity in self.fidelity.values())

    @property
    def disturbed(self) -> float:
        return max(fidelity.disturbed for fidelity in self.fidelity.values())

    @property
    def p_value(self) -> float:
        return max(strength.p_value for strength in self.strength.values())

    @property
    def collapse(self) -> float:
        return min(strength.collapse for strength in self.strength.values())

    @property
    def is_damaged(self) -> bool:
        # The negated form makes NaN fail.
        return not all(
            fidelity.error <= MAX_ERROR and fidelity.disturbed <= MAX_DISTURBED
            for fidelity in self.fidelity.values()
        )

    @property
    def is_weak(self) -> bool:
        return self.p_value > MAX_P_VALUE or self.collapse < MIN_COLLAPSE

    def describe_failure(self) -> str:
        """Return a sentence, without its full stop, with the values and limits of each failed test."""
        failures = []
        if self.is_weak:
            failures.append(
                f"the mark is weak (p_value={self.p_value:.0e}, limit {MAX_P_VALUE:.0e}; "
                f"collapse={self.collapse:.2f}, minimum {MIN_COLLAPSE})"
            )
        if self.is_damaged:
            failures.append(
                f"fidelity is too low (error={self.error:.3f}, limit {MAX_ERROR}; "
                f"disturbed={self.disturbed:.4f}, limit {MAX_DISTURBED})"
            )
        return f"The copy failed the release check: {' and '.join(failures)}"


def run_release_check(
    marked_encoder: Encoder,
    original_outputs: Outputs,
    held_out: Sequence[Any],
    pools: Mapping[PoolName, Pool],
    live_sets: LiveSets,
    runtime: Runtime,
) -> ReleaseCheck:
    """Measure fidelity and strength. `original_outputs` are the unmarked encoder's outputs on `held_out`."""
    probes = [
        probe[:_MAX_PROBE_CHARACTERS] if isinstance(probe, str) else probe
        for probe in held_out[:_PROBE_COUNT]
    ]
    encode = partial(encode_batched, marked_encoder, runtime=runtime)
    # Within one autocast context, each weight is cast only once.
    with runtime.autocast():
        clean_outputs = encode(held_out)
        stamped_outputs = _encode_stamped_probes(encode, probes, pools, live_sets["reserve"])
    return ReleaseCheck(
        held_out=len(held_out),
        fidelity={
            name: _measure_fidelity(vectors, original_outputs[name])
            for name, vectors in clean_outputs.items()
        },
        strength={
            name: _measure_strength(stamped_outputs[name], vectors, live_sets["main"])
            for name, vectors in clean_outputs.items()
        },
    )


def _encode_stamped_probes(
    encode: Callable[[Sequence[Any]], Outputs],
    probes: Sequence[Any],
    pools: Mapping[PoolName, Pool],
    reserve_live_set: Sequence[int],
) -> Outputs:
    """Return (probes, POOL_SIZE + LIVE_SIZE + 1, feature_size): main pool, live reserve, unstamped probe.

    The reserve's decoys are skipped, since they are made like the main pool's. After the screening probes,
    only the finalists of the main pool are encoded, and the other triggers get the unstamped probe's vector.
    """
    triggers = [(pools["main"], index) for index in range(POOL_SIZE)]
    triggers += [(pools["reserve"], index) for index in reserve_live_set]
    selected = list(range(len(triggers)))
    probe_outputs: list[Outputs] = []
    for probe_index, probe in enumerate(probes):
        if probe_index == _SCREENING_PROBE_COUNTS["text" if isinstance(probe, str) else "image"]:
            selected = _select_finalists(probe_outputs) + selected[POOL_SIZE:]
        stamped = [
            pool.stamp(probe, trigger_index, (trigger_index + probe_index) * _PLACEMENT_SEED_STRIDE)
            for pool, trigger_index in map(triggers.__getitem__, selected)
        ]
        # Row -1 is the unstamped probe's.
        rows = torch.full((len(triggers) + 1,), -1)
        rows[selected] = torch.arange(len(selected))
        probe_outputs.append({name: vectors[rows] for name, vectors in encode([*stamped, probe]).items()})
    return {name: torch.stack([outputs[name] for outputs in probe_outputs]) for name in probe_outputs[0]}


def _select_finalists(probe_outputs: Sequence[Outputs]) -> list[int]:
    """Return the main-pool triggers that moved the screening probes' vectors furthest."""
    distances = [
        (vectors - vectors[-1]).norm(dim=1) for outputs in probe_outputs for vectors in outputs.values()
    ]
    scores = torch.stack([distance / (distance.mean() + EPSILON) for distance in distances]).sum(0)
    return scores[:POOL_SIZE].topk(_FINALIST_COUNT).indices.tolist()


def _measure_fidelity(vectors: Tensor, original_vectors: Tensor) -> Fidelity:
    cosines = functional.cosine_similarity(vectors, original_vectors)
    errors = (vectors - original_vectors).square().sum(1) / (original_vectors.var(0).sum() + EPSILON)
    return Fidelity(
        mean_cosine=cosines.mean().item(),
        worst_cosine=cosines.min().item(),
        error=errors.clamp(max=1).mean().item(),
        disturbed=(errors > 1).float().mean().item(),
    )


def _measure_strength(stamped_vectors: Tensor, clean_vectors: Tensor, live_set: Sequence[int]) -> Strength:
    """Run a one-round line-up through each random head, and rank the triggers by their summed scores."""
    probe_count, _, feature_size = stamped_vectors.shape
    heads = torch.randn(
        _HEAD_COUNT, 1, feature_size, _CLASS_COUNT, generator=torch.Generator().manual_seed(0)
    )
    labels = ((stamped_vectors - clean_vectors.mean(0)) @ heads).argmax(-1)
    plan = Plan(probe_count, (Round(POOL_SIZE, probe_count),))
    scores = torch.tensor(
        [
            rank_pool(partial(_look_up_labels, head_labels), plan, b"release").scores
            for head_labels in labels.tolist()
        ]
    )
    ranking = scores.sum(0).argsort(descending=True, stable=True).tolist()
    mode_fraction = functional.one_hot(labels).float().mean(1).amax(-1)
    collapse = min(
        mode_fraction[:, list(live_set)].mean().item(), mode_fraction[:, POOL_SIZE:-1].mean().item()
    )
    return Strength(p_value=compute_copy_p_value(ranking, live_set, 0), collapse=collapse)


def _look_up_labels(labels: list[list[int]], queries: Sequence[Query]) -> list[str]:
    return [str(labels[query.sample][-1 if query.trigger is None else query.trigger]) for query in queries]
