"""Attempts by a forger to make the line-up accuse an unmarked classifier."""

import random
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from pydantic import BaseModel, FiniteFloat
from torch import Tensor
from torch.optim import Adam, Optimizer

from sslwm.cases.query_runner import QueryInputs, run_lineup
from sslwm.cases.schedule import BudgetConfig, Schedule
from sslwm.cases.verdict import compute_verdict
from sslwm.cases.verify import verify
from sslwm.constants import LINEUP_VERSION
from sslwm.keys.key import SECRET_BYTES, Key
from sslwm.paper.baselines.config import BASELINE_CONFIGS, RunConfig
from sslwm.paper.baselines.crafted_samples import CLAIMED_COPY_INDEX, build_crafted_samples
from sslwm.paper.baselines.learnable_patch import LearnablePatch, build_box_mask
from sslwm.paper.baselines.trainer import BaselineTrainer, load_held_out_pixels
from sslwm.paper.experiment import RANDOM_SEED, Experiment
from sslwm.paper.triggers import SquareBox
from sslwm.suspects.loading import open_suspect
from sslwm.suspects.options import SuspectOptions
from sslwm.training.classifier import Classifier
from sslwm.triggers.pool import Pool

# Maps the forger's key and the line-up's seed to a p-value.
type ClaimFunction = Callable[[Key, bytes], float]

_TARGET_LABEL = 0
_SEED_BYTES = 8


class ForgeryResult(BaseModel):
    """`p_values` has one entry for each key that the forger tried."""

    forgery: str
    p_values: list[FiniteFloat]


class TargetedPatchForgery(BaselineTrainer[RunConfig]):
    """Optimizes a patch that forces one label on a white-box classifier, as a real trigger would."""

    def __init__(
        self,
        experiment: Experiment,
        config: RunConfig,
        classifier: Classifier,
        patch: LearnablePatch,
        shadow_pixels: Tensor,
    ) -> None:
        super().__init__(experiment, config)
        self.classifier = classifier
        self.patch = patch
        self._shadow_pixels = shadow_pixels

    def build_optimizers(self) -> list[Optimizer]:
        return [Adam(self.patch.parameters(), self.config.learning_rate)]

    def compute_losses(self) -> Iterator[Tensor]:
        logits = self.classifier({"pixels": self.patch(self.sample_batch(self._shadow_pixels))})
        yield -logits.log_softmax(1)[:, _TARGET_LABEL].mean()


class SubstitutedPool(Pool):
    """The key's pool with `patch` in place of every live trigger. `verify` cannot be given such a pool."""

    def __init__(self, key: Key, patch: LearnablePatch) -> None:
        super().__init__(key.derive_pool_seed("image"), "image")
        self._live_triggers = key.derive_live_set("image", CLAIMED_COPY_INDEX)
        self._patch = patch

    def stamp(self, sample: Any, trigger_index: int, placement_seed: int) -> Any:
        if trigger_index in self._live_triggers:
            return self._patch.stamp_image(sample)
        return super().stamp(sample, trigger_index, placement_seed)


def evaluate_false_claims(
    experiment: Experiment, task_name: str, get_untargeted_patch: Callable[[], LearnablePatch]
) -> list[ForgeryResult]:
    """Return the line-up's p-values on the clean classifier of `task_name`, for each forgery.

    Triggers and live sets derive from the key, so a real forger can choose only the key and the samples.
    Substituting a patch bypasses that restriction, to test the ranking alone. With a targeted patch it is
    the positive control: if that claim fails too, the failure of the others is uninformative.
    """
    config = BASELINE_CONFIGS[experiment.scale]

    @cache
    def get_classifier() -> Classifier:
        return experiment.train_classifier(experiment.load_clean_encoder(), task_name)

    @cache
    def get_targeted_patch() -> LearnablePatch:
        image_size = experiment.config.method.input_size
        box = SquareBox(left=0, top=0, size=round(image_size * config.targeted_patch_fraction))
        torch.manual_seed(RANDOM_SEED)
        patch = LearnablePatch(build_box_mask(image_size, box))
        shadow_pixels = load_held_out_pixels(experiment)
        forgery = TargetedPatchForgery(
            experiment, config.forged_patch, get_classifier(), patch, shadow_pixels
        )
        return forgery.fit(f"targeted-patch-{task_name}", box).patch

    def claim_with_patch(get_patch: Callable[[], LearnablePatch], key: Key, seed: bytes) -> float:
        samples = experiment.datasets.load_task(task_name).test
        suspect = open_suspect(get_classifier().predict, "image", SuspectOptions())
        schedule = Schedule(BudgetConfig(), len(samples), seed)
        ranking = run_lineup(
            QueryInputs(samples, SubstitutedPool(key, get_patch())), schedule, suspect
        ).ranking
        return compute_verdict(ranking, key, "image").p_value

    def claim_with_test_samples(key: Key, seed: bytes, reserve: bool = False) -> float:
        samples = experiment.datasets.load_task(task_name).test
        return verify(get_classifier().predict, key, samples, seed=seed, reserve=reserve).p_value

    def claim_with_crafted_samples(key: Key, seed: bytes) -> float:
        attack = build_crafted_samples(experiment, config.crafted_samples, get_classifier(), key)
        samples = attack.fit("samples", key.commitment).render_images()
        return verify(get_classifier().predict, key, samples, seed=seed).p_value

    def run_forgery(
        name: str, claim: ClaimFunction, key_count: int = config.attack_key_count
    ) -> ForgeryResult:
        p_values = []
        for key_index in range(key_count):
            rng = random.Random(key_index)
            compute = partial(claim, Key("Forger", rng.randbytes(SECRET_BYTES)), rng.randbytes(_SEED_BYTES))
            p_values.append(
                experiment.get_or_compute("forger", float, compute, name, key_index, config, LINEUP_VERSION)
            )
        return ForgeryResult(forgery=name, p_values=p_values)

    return [
        run_forgery(
            "The forged patch in place of the live triggers", partial(claim_with_patch, get_untargeted_patch)
        ),
        run_forgery("New keys, ordinary samples", claim_with_test_samples, config.key_count),
        run_forgery("Samples crafted for the key", claim_with_crafted_samples),
        run_forgery("The same keys, in an arbiter's repeat", partial(claim_with_test_samples, reserve=True)),
        run_forgery(
            "A targeted patch in place of the live triggers", partial(claim_with_patch, get_targeted_patch)
        ),
    ]
