"""The image detectors, and the defenses built on them, against backdoors injected into a small CNN."""

from dataclasses import replace

import pytest
import torch
from PIL import Image

from sslwm.audit.detectors.backdoor_injection import (
    TARGET_LABEL,
    inject_badencoder,
    inject_badnets,
    poison_sample,
)
from sslwm.audit.detectors.config import DetectorConfig
from sslwm.audit.detectors.decree import compute_mean_cosine
from sslwm.audit.detectors.differentiable_preprocessing import (
    convert_to_image,
    get_preprocessor,
    sample_images,
)
from sslwm.audit.detectors.februus import inpaint_pixels
from sslwm.audit.detectors.inversion import Trigger
from sslwm.audit.detectors.lof import run_lof_on_traffic
from sslwm.audit.detectors.metrics import compute_jaccard
from sslwm.audit.detectors.registry import DETECTORS, run_detectors
from sslwm.audit.detectors.results import DetectorResult, Inapplicable
from sslwm.audit.detectors.target_model import Trial, compute_flip_rate
from sslwm.audit.resizing import resize_encoder
from sslwm.encoders.protocol import ImageEncoder
from sslwm.training.downstream import compute_accuracy
from tests.audit import image_task
from tests.audit.detectors.target_models import run_defense, train_control

DETECTOR_CONFIG = DetectorConfig(steps=40, batch=4, neurons=6, starts=1, inputs=120, shadow_models=64)
INVERSION_DETECTORS = ("neural-cleanse", "abs", "decree")


@pytest.fixture(scope="module")
def control():
    torch.manual_seed(0)
    return train_control(image_task.make_encoder(), image_task.make_task(), DETECTOR_CONFIG)


def run_on_control(name, control):
    """Run one detector, with the control in the role of the marked model too."""
    return next(run_detectors(control, control.classifier, poison_sample, [name]))


def replace_encoder(model, encoder):
    classifier = model.classifier.clone()
    classifier.encoder = encoder
    return model.with_classifier(classifier)


@pytest.mark.parametrize("name", [name for name, detector in DETECTORS.items() if detector.supports("image")])
def test_detector_flags_backdoored_model_and_not_control(name, control):
    result = run_on_control(name, control)
    assert result.backdoor.is_effective
    assert result.outcome == "not found"
    assert DetectorResult.model_validate_json(result.model_dump_json()) == result
    for reading in result.readings.values():
        assert reading.figures.get("false_alarms", 0) <= 0.05
        assert ("jaccard" in reading.figures) == bool(reading.pictures) == (name in INVERSION_DETECTORS)


@pytest.mark.parametrize("name", ["cleanse-unlearn", "cleanse-prune", "decree-unlearn", "februus"])
def test_defense_removes_backdoor_and_preserves_accuracy(name, control):
    inject_backdoor = inject_badencoder if name == "decree-unlearn" else inject_badnets
    task, backdoored = control.task, control.get_or_compute(inject_backdoor).trial.model
    poisoned_images = [poison_sample(image, 0) for image in task.test]

    def compute_success_rate(predict):
        return compute_flip_rate(task.test_labels, torch.tensor(predict(poisoned_images)), TARGET_LABEL)

    torch.manual_seed(0)
    predict = run_defense(name, backdoored).predict
    assert compute_success_rate(predict) < 0.5
    assert compute_success_rate(backdoored.classifier.predict) > 0.9
    assert compute_accuracy(predict(task.test), task.test_labels) > 0.7


def test_badencoder_reaches_decree_target_cosine(control):
    trial = control.get_or_compute(inject_badencoder).trial
    assert compute_mean_cosine(trial.stamped_features) > 0.99
    assert compute_mean_cosine(trial.model.test_features) < 0.9


def test_decree_masks_reach_target_cosine_on_held_out_images(control):
    readings = run_on_control("decree", control).readings
    assert len(readings) == 3
    for reading in readings.values():
        assert reading.figures["cosine"] > 0.99


@pytest.mark.parametrize("mask_fraction", [1e-6, 0.01, 0.6])
def test_grow_mask_scales_area_and_contains_original_mask(mask_fraction):
    torch.manual_seed(0)
    logits = 30 * torch.randn(1, 32, 32)
    mask = (logits - logits.quantile(1 - mask_fraction)).sigmoid()
    grown = Trigger(mask, torch.rand(3, 32, 32)).grow_mask(1.25)
    assert grown.mask_fraction == pytest.approx(1.25 * float(mask.mean()), rel=0.01)
    assert (grown.mask >= mask).all()


def test_lof_ignores_distribution_shift_between_splits(control):
    darkened_images = [image.point(lambda value: value // 2) for image in control.task.test]
    shifted = replace(control, task=replace(control.task, test=darkened_images))
    reading = run_lof_on_traffic(Trial(shifted, lambda image, _index: image, shifted))
    assert reading.figures["detection"] == pytest.approx(0.05, abs=0.02)


def test_inapplicable_detector_is_skipped_with_reason(control):
    task = control.task
    binary_task = replace(task, train_labels=task.train_labels % 2, test_labels=task.test_labels % 2)
    small_task = replace(task, test=task.test[:10], test_labels=task.test_labels[:10])
    for name, unsupported_task, expected_reason in [
        ("onion", task, "supports only text tasks"),
        ("neural-cleanse", binary_task, "needs 4 labels"),
        ("lof-clean", small_task, "needs 40 inputs"),
    ]:
        result = run_on_control(name, replace(control, task=unsupported_task))
        assert result.outcome == "skipped"
        assert expected_reason in result.summary


def test_differentiable_preprocessor_matches_encoder_preprocessing(control):
    encoder = resize_encoder(control.classifier.encoder, 48)
    model = replace_encoder(control, encoder)
    images = sample_images(model, 4)
    expected = encoder.prepare(list(map(convert_to_image, images)))
    torch.testing.assert_close(get_preprocessor(model)(images), expected, rtol=0, atol=0.03)


def test_differentiable_preprocessor_rejects_rotation(control):
    encoder = control.classifier.encoder
    rotating_encoder = ImageEncoder(
        encoder.model, lambda image: encoder.preprocess(image.transpose(Image.Transpose.ROTATE_90))
    )
    with pytest.raises(Inapplicable, match="does more than resize"):
        get_preprocessor(replace_encoder(control, rotating_encoder))


@pytest.mark.parametrize(("shift", "expected"), [(0, 1), (2, 1 / 3), (4, 0)])
def test_jaccard_of_shifted_square(shift, expected):
    true_mask = torch.zeros(1, 32, 32, dtype=torch.bool)
    true_mask[:, :4, :4] = True
    assert compute_jaccard(0.3 * true_mask.roll(shift, 2), true_mask) == pytest.approx(expected)


def test_inpainting_interpolates_masked_region_and_preserves_other_pixels():
    pixels, keep_mask = 0.4 + 0.1 * torch.rand(1, 3, 21, 21), torch.ones(1, 1, 21, 21)
    pixels[..., 3:12, 9:], keep_mask[..., 3:12, 9:] = 1, 0
    inpainted = inpaint_pixels(pixels, keep_mask)
    torch.testing.assert_close(inpainted * keep_mask, pixels * keep_mask)
    assert inpainted.min() >= 0.4 and inpainted.max() <= 0.5
