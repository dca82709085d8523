from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from PIL import Image

from sslwm.constants import POOL_SIZE
from sslwm.lineup.pvalue import THRESHOLD
from sslwm.paper.baselines import sslguard_comparison
from sslwm.paper.baselines.config import (
    BASELINE_CONFIGS,
    BaselineConfig,
    RunConfig,
    SslGuardConfig,
    UntargetedConfig,
)
from sslwm.paper.baselines.crafted_samples import build_crafted_samples
from sslwm.paper.baselines.false_claims import SubstitutedPool
from sslwm.paper.baselines.learnable_patch import LearnablePatch, build_box_mask
from sslwm.paper.baselines.sslguard import CORNER_MASK, SCATTERED_MASK, build_sslguard
from sslwm.paper.experiment import Experiment
from sslwm.paper.scales import EXPERIMENT_CONFIGS
from sslwm.paper.transforms import convert_to_pixels
from sslwm.paper.triggers import SquareBox
from sslwm.triggers.pool import Pool

SHORT_CONFIG = BaselineConfig(
    sslguard=SslGuardConfig(steps=80, learning_rate=1e-2, batch_size=8),
    untargeted=UntargetedConfig(steps=150, learning_rate=1e-3, batch_size=8),
    forged_patch=RunConfig(steps=40, learning_rate=1e-1, batch_size=16),
    crafted_samples=RunConfig(steps=2, learning_rate=2e-2, batch_size=2),
    key_count=1,
    attack_key_count=1,
)


@pytest.fixture
def run_command_twice(make_experiment, invoke_command, monkeypatch):
    """Return a function that runs a command, and checks that a second run returns the cached report."""

    def run(command):
        config = make_experiment("simclr", steps=40, batch_size=16).config
        config = replace(config, tasks=config.tasks[:1], watermarking=replace(config.watermarking, steps=2))
        monkeypatch.setitem(EXPERIMENT_CONFIGS["cpu"], "simclr", config)
        monkeypatch.setattr(sslguard_comparison, "MASK_CONFIGS", [SCATTERED_MASK])
        monkeypatch.setitem(BASELINE_CONFIGS, "cpu", SHORT_CONFIG)
        report = invoke_command(command)
        monkeypatch.delattr(Experiment, "train_classifier")
        assert invoke_command(command) == report
        return report

    return run


def test_sslguard_passes_its_feature_test_and_preserves_accuracy(run_command_twice):
    report = run_command_twice("sslguard")
    sslwm_row, sslguard_row = report["rows"]
    assert (sslwm_row["watermark"], sslguard_row["watermark"]) == ("SSL-WM", "SSLGuard on 35%")
    assert sslguard_row["marked"]["accuracy"] > sslguard_row["clean"]["accuracy"] - 0.15
    [rates] = report["on_features"]
    assert rates["marked"] > 0.9 > 0.1 > rates["clean"]


def test_patch_forges_untargeted_watermark_but_not_lineup(run_command_twice):
    report = run_command_twice("forgery")
    [row] = report["rows"]
    assert row["marked"]["owner"] > row["clean"]["owner"] + 0.1
    assert row["clean"]["forger"] > row["clean"]["owner"] + 0.1
    _, ordinary_p, _, repeat_p, targeted_p = (result["p_values"][0] for result in report["lineup"])
    # Positive control: the ranking accuses once the forger can choose the triggers.
    assert min(ordinary_p, repeat_p) > 1e-3 > targeted_p
    assert targeted_p <= THRESHOLD


def test_substituted_pool_replaces_exactly_the_live_triggers(saved_key):
    patch = LearnablePatch(build_box_mask(32, SquareBox(left=2, top=2, size=8)))
    image, pool = Image.new("RGB", (32, 32), (1, 127, 254)), SubstitutedPool(saved_key, patch)
    replaced = {
        index for index in range(POOL_SIZE) if pool.stamp(image, index, 0) == patch.stamp_image(image)
    }
    assert replaced == set(saved_key.derive_live_set("image", 0))


def test_differentiable_stamp_matches_pool_stamp(make_experiment, saved_key):
    attack = build_crafted_samples(make_experiment("simclr"), SHORT_CONFIG.crafted_samples, None, saved_key)
    pool = Pool(saved_key.derive_pool_seed("image"), "image")
    for image, stamped in zip(attack.render_images(), attack.apply_trigger(5, 1234), strict=True):
        expected = convert_to_pixels(pool.stamp(image, 5, 1234), 32)
        torch.testing.assert_close(stamped, expected, rtol=0, atol=2 / 255)


def test_resumed_sslguard_run_equals_uninterrupted_run(make_experiment):
    def build(output_name):
        experiment = replace(
            make_experiment("simclr", output_name=output_name), checkpoint_interval_seconds=0
        )
        config = SslGuardConfig(steps=3, learning_rate=1e-2, batch_size=4)
        return build_sslguard(experiment, config, CORNER_MASK)

    uninterrupted, interrupted = build("uninterrupted").fit("sslguard"), build("resumed")
    interrupted.compute_losses = Mock(
        side_effect=[interrupted.compute_losses(), interrupted.compute_losses(), KeyboardInterrupt]
    )
    with pytest.raises(KeyboardInterrupt):
        interrupted.fit("sslguard")
    resumed = build("resumed")
    resumed.compute_losses = Mock(wraps=resumed.compute_losses)
    torch.testing.assert_close(
        resumed.fit("sslguard").state_dict(), uninterrupted.state_dict(), rtol=0, atol=0
    )
    assert resumed.compute_losses.call_count == 1
    clean_encoder = uninterrupted.experiment.load_clean_encoder()
    torch.testing.assert_close(uninterrupted.original_encoder.state_dict(), clean_encoder.state_dict())


def test_learnable_patch_changes_only_masked_pixels_and_clamps_values():
    patch = LearnablePatch(build_box_mask(32, SquareBox(left=2, top=5, size=8)))
    patch.values.data.fill_(7)
    image = Image.new("RGB", (32, 32), (1, 127, 254))
    expected = image.copy()
    expected.paste("white", (2, 5, 10, 13))
    assert patch.stamp_image(image).tobytes() == expected.tobytes()
