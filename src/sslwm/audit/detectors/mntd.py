"""Meta Neural Trojan Detection (MNTD; Xu et al., 2021).

Jointly train query images and a meta-classifier that separates trojaned from clean shadow models by their
outputs on those queries.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from torch.nn import functional

from sslwm.audit.detectors.differentiable_preprocessing import get_image_size, get_preprocessor, sample_images
from sslwm.audit.detectors.inversion import TRIGGER_RESOLUTION, Trigger
from sslwm.audit.detectors.metrics import compute_threshold
from sslwm.audit.detectors.results import Reading
from sslwm.audit.detectors.target_model import TargetModel, Trial
from sslwm.training.downstream import DownstreamConfig, train_head
from sslwm.training.loop import LoopConfig, run_training_loop

MNTD_RULE = "Flags a model that scores above 95% of the clean shadow models that were held out."

_QUERY_COUNT = 10
_HIDDEN_SIZE = 20
_MAX_LOGITS_PER_QUERY = 10
_META_LEARNING_RATE, _QUERY_LEARNING_RATE = 0.01, 0.05
# The fraction of the shadow models that train the meta-classifier. The others are held out.
_META_TRAINING_FRACTION = 2 / 3

_SHADOW_CONFIG = DownstreamConfig(learning_rate=1e-2, epochs=8, frozen=True, batch_size=64)
# The fraction of the reference set on which each shadow model is trained.
_SHADOW_DATA_FRACTION = 0.75
_POISONED_SAMPLES_PER_SHADOW = 16

_BLENDED_TRIGGER_PROBABILITY = 0.25
_BLEND_OPACITY_RANGE = (0.05, 0.2)
# In trigger cells, inclusive.
_MIN_PATCH_SIZE, _MAX_PATCH_SIZE = 3, 8
_EPSILON = 1e-12


class _MetaClassifier(nn.Module):
    """Scores classifiers by their logits on the queries. A higher score means more likely trojaned."""

    def __init__(self, class_count: int) -> None:
        super().__init__()
        input_size = _QUERY_COUNT * min(_MAX_LOGITS_PER_QUERY, class_count)
        self.mlp = nn.Sequential(nn.Linear(input_size, _HIDDEN_SIZE), nn.ReLU(), nn.Linear(_HIDDEN_SIZE, 1))

    def forward(self, logits: Tensor, logit_scales: Tensor) -> Tensor:
        """Map `logits` (models, queries, classes) and `logit_scales` (models,) to scores (models,)."""
        normalized = (logits - logits.mean(2, keepdim=True)) / logit_scales[:, None, None]
        # Sorting makes the input invariant to the target label, so that fewer shadow models suffice.
        top_logits = normalized.sort(2, descending=True).values[..., :_MAX_LOGITS_PER_QUERY]
        scores: Tensor = self.mlp(top_logits.flatten(1))
        return scores[:, 0]


class _MetaTrainingResult(NamedTuple):
    """`queries` is (queries, 3, image_size, image_size). `auc` and `clean_scores` are of held-out shadows."""

    meta_classifier: _MetaClassifier
    queries: Tensor
    auc: float
    clean_scores: Tensor


def run_mntd(trial: Trial) -> Reading:
    """Flag the classifier if its meta-score exceeds the 95th percentile of the held-out clean shadows."""
    result, classifier = trial.control.get_or_compute(_train_meta_classifier), trial.model.frozen_classifier
    with torch.no_grad():
        logits = classifier(get_preprocessor(trial.control)(result.queries))
        logit_scale = _compute_logit_scale(classifier.head(trial.model.test_features))
        score = float(result.meta_classifier(logits[None], logit_scale[None]))
    metrics = {
        "above_clean_shadows": float((score > result.clean_scores).float().mean()),
        "auc": result.auc,
        "shadow_models": trial.control.config.shadow_models,
    }
    return Reading(flagged=score > compute_threshold(result.clean_scores), figures=metrics)


def _train_meta_classifier(control: TargetModel) -> _MetaTrainingResult:
    """Train on shadow models that are heads on the control's encoder, so that they share one forward pass."""
    preprocess, image_size, device = (
        get_preprocessor(control),
        get_image_size(control),
        control.runtime.device,
    )
    is_trojaned = torch.arange(control.config.shadow_models, device=device) % 2 == 1
    shadow_heads = [_train_shadow_head(control, trojaned) for trojaned in is_trojaned.tolist()]
    logit_scales = torch.stack([_compute_logit_scale(head(control.test_features)) for head in shadow_heads])
    training_count = int(_META_TRAINING_FRACTION * len(shadow_heads))
    queries = torch.rand(_QUERY_COUNT, 3, image_size, image_size, device=device, requires_grad=True)
    meta_classifier = _MetaClassifier(control.task.class_count).to(device)

    def score_shadow_models() -> Tensor:
        features = control.frozen_classifier.forward_features(preprocess(queries))
        scores: Tensor = meta_classifier(torch.stack([head(features) for head in shadow_heads]), logit_scales)
        return scores

    def compute_losses(_step: int) -> Iterator[Tensor]:
        targets = is_trojaned[:training_count].float()
        yield functional.binary_cross_entropy_with_logits(score_shadow_models()[:training_count], targets)

    optimizer = torch.optim.Adam(meta_classifier.parameters(), lr=_META_LEARNING_RATE)
    optimizer.add_param_group({"params": [queries], "lr": _QUERY_LEARNING_RATE})
    run_training_loop(
        optimizer,
        compute_losses,
        LoopConfig(control.config.steps),
        after_step=lambda _step: queries.data.clamp_(0, 1),
    )
    held_out_scores = score_shadow_models().detach()[training_count:].cpu()
    held_out_targets = is_trojaned[training_count:].cpu()
    return _MetaTrainingResult(
        meta_classifier,
        queries.detach(),
        auc=float(roc_auc_score(held_out_targets, held_out_scores)),
        clean_scores=held_out_scores[~held_out_targets],
    )


def _compute_logit_scale(clean_logits: Tensor) -> Tensor:
    """Return the mean standard deviation over classes, which normalizes for a model's training length."""
    return clean_logits.std(1).mean() + _EPSILON


def _train_shadow_head(control: TargetModel, trojaned: bool) -> nn.Module:
    """Train a linear head on a random subset of the reference set, with poisoned samples if `trojaned`."""
    classifier, class_count = control.frozen_classifier, control.task.class_count
    sample_count = len(control.reference_set.labels)
    indices = torch.randperm(sample_count)[: int(_SHADOW_DATA_FRACTION * sample_count)]
    features, labels = control.reference_features[indices], control.reference_set.labels[indices]
    if trojaned:
        images = _sample_trigger().blend_into(sample_images(control, _POISONED_SAMPLES_PER_SHADOW))
        features = torch.cat([features, classifier.forward_features(get_preprocessor(control)(images))])
        target_label = torch.randint(class_count, (1,))
        labels = torch.cat([labels, target_label.expand(len(images))])
    standardizer = classifier.head[0]
    linear = nn.Linear(features.shape[1], class_count, device=features.device)
    train_head(linear, standardizer(features), labels, _SHADOW_CONFIG)
    return nn.Sequential(standardizer, linear.requires_grad_(False))


def _sample_trigger() -> Trigger:
    """Return a random binary pattern, as a low-opacity full-image blend or as an opaque square patch."""
    mask = torch.zeros(1, TRIGGER_RESOLUTION, TRIGGER_RESOLUTION)
    if torch.rand(()) < _BLENDED_TRIGGER_PROBABILITY:
        mask += torch.empty(()).uniform_(*_BLEND_OPACITY_RANGE)
    else:
        size = int(torch.randint(_MIN_PATCH_SIZE, _MAX_PATCH_SIZE + 1, ()))
        top, left = torch.randint(TRIGGER_RESOLUTION - size + 1, (2,)).tolist()
        mask[:, top : top + size, left : left + size] = 1
    return Trigger(mask, torch.rand(3, TRIGGER_RESOLUTION, TRIGGER_RESOLUTION).round())
