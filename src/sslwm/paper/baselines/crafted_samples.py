"""Adversarial samples against the line-up, in which a claimant controls only the key and the samples."""

from collections.abc import Iterator
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Adam, Optimizer

from sslwm.constants import POOL_SIZE
from sslwm.keys.key import Key
from sslwm.lineup.plan import MIN_SAMPLES
from sslwm.lineup.ranking import PLACEMENT_SEED_COUNT
from sslwm.paper.baselines.config import RunConfig
from sslwm.paper.baselines.learnable_patch import project_to_pixel_range
from sslwm.paper.baselines.trainer import BaselineTrainer, load_held_out_pixels
from sslwm.paper.experiment import Experiment
from sslwm.paper.transforms import convert_to_image, convert_to_pixels
from sslwm.training.classifier import Classifier
from sslwm.triggers.pool import Pool

# The copy whose live set the forger claims.
CLAIMED_COPY_INDEX = 0


class CraftedSamples(BaselineTrainer[RunConfig]):
    """Optimizes images to get label 0 with the forger's live triggers at any position, and not with decoys.

    The forger has white-box access to the unmarked classifier, and may change every pixel.
    """

    def __init__(
        self,
        experiment: Experiment,
        config: RunConfig,
        classifier: Classifier,
        pool: Pool,
        live_triggers: Tensor,
        initial_pixels: Tensor,
    ) -> None:
        super().__init__(experiment, config)
        self.classifier = classifier
        self.pixels = nn.Parameter(initial_pixels.clone())
        self._pool = pool
        self._live_triggers = live_triggers
        self._decoy_triggers = torch.tensor(
            [index for index in range(POOL_SIZE) if index not in live_triggers]
        )

    def build_optimizers(self) -> list[Optimizer]:
        return [Adam([self.pixels], self.config.learning_rate)]

    def compute_losses(self) -> Iterator[Tensor]:
        triggers = torch.cat(
            [self.sample_batch(self._live_triggers), self.sample_batch(self._decoy_triggers)]
        )
        placement_seeds = torch.randint(PLACEMENT_SEED_COUNT, triggers.shape).tolist()
        stamped = torch.cat(list(map(self.apply_trigger, triggers.tolist(), placement_seeds, strict=True)))
        logits = self.classifier({"pixels": stamped})
        margins = logits[:, 0] - logits[:, 1:].amax(1)
        is_live = torch.isin(triggers, self._live_triggers.to(triggers)).repeat_interleave(len(self.pixels))
        yield functional.binary_cross_entropy_with_logits(margins, is_live.float())

    def render_images(self) -> list[Image.Image]:
        return [convert_to_image(pixels) for pixels in project_to_pixel_range(self.pixels)]

    def apply_trigger(self, trigger_index: int, placement_seed: int) -> Tensor:
        """Return the stamped samples, shaped (N, 3, H, W), as a differentiable function of their pixels.

        Stamping is affine in each pixel, so its results on a black and a white image determine it.
        """
        image_size = self.pixels.shape[2]
        stamped_images: list[Any] = [
            self._pool.stamp(Image.new("RGB", (image_size, image_size), color), trigger_index, placement_seed)
            for color in ("black", "white")
        ]
        on_black, on_white = (
            convert_to_pixels(image, image_size).to(self.pixels) for image in stamped_images
        )
        return torch.lerp(on_black, on_white, project_to_pixel_range(self.pixels))


def build_crafted_samples(
    experiment: Experiment, config: RunConfig, classifier: Classifier, key: Key
) -> CraftedSamples:
    """Return the attack for `key`, initialized with the fewest held-out images that `verify` accepts."""
    return CraftedSamples(
        experiment,
        config,
        classifier,
        Pool(key.derive_pool_seed("image"), "image"),
        torch.tensor(key.derive_live_set("image", CLAIMED_COPY_INDEX)),
        load_held_out_pixels(experiment)[:MIN_SAMPLES],
    )
