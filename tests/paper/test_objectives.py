import sys
from copy import deepcopy

import pytest
import torch
from lightly.loss import NTXentLoss
from timm.layers import BatchNormAct2d
from torch.nn.functional import cosine_similarity, normalize, softplus

from sslwm.errors import MissingExtraError
from sslwm.paper.networks import build_image_encoder, encode_pixels
from sslwm.paper.objectives import clip
from sslwm.paper.objectives.batch_norm import CleanBatchNormMode, recalibrate_batch_norm
from sslwm.paper.objectives.byol import compute_byol_loss
from sslwm.paper.objectives.ema import MomentumEncoder
from sslwm.paper.objectives.moco import compute_info_nce_loss
from sslwm.paper.objectives.registry import OBJECTIVES
from sslwm.paper.objectives.simclr import compute_nt_xent_loss
from sslwm.paper.scales import EXPERIMENT_CONFIGS

BATCH_SIZE, PROJECTION_DIM = 12, 16


@pytest.fixture
def projections():
    """Four random batches."""
    torch.manual_seed(0)
    return torch.randn(4, BATCH_SIZE, PROJECTION_DIM).unbind()


def compute_contrastive_term(anchor, positive, candidates, temperature):
    """Return -log(exp(cos(anchor, positive) / t) / sum of exp(cos(anchor, candidate) / t))."""
    numerator = (cosine_similarity(anchor, positive, 0) / temperature).exp()
    denominator = sum((cosine_similarity(anchor, row, 0) / temperature).exp() for row in candidates)
    return -(numerator / denominator).log()


@pytest.mark.parametrize("temperature", [0.1, 0.5])
def test_nt_xent_loss_matches_formula(projections, temperature):
    views = torch.cat(projections[:2])
    terms = [
        compute_contrastive_term(
            anchor, views[index - BATCH_SIZE], [*views[:index], *views[index + 1 :]], temperature
        )
        for index, anchor in enumerate(views)
    ]
    torch.testing.assert_close(compute_nt_xent_loss(views, temperature), torch.stack(terms).mean())


def test_info_nce_loss_matches_lightly(projections):
    queries, keys, earlier_keys, _ = projections
    reference_loss = NTXentLoss(0.5, memory_bank_size=(BATCH_SIZE, PROJECTION_DIM))
    reference_loss(queries.requires_grad_(), earlier_keys)
    loss = compute_info_nce_loss(queries, normalize(keys), normalize(earlier_keys), 0.5)
    torch.testing.assert_close(loss, reference_loss(queries, keys))


def test_byol_loss_matches_formula(projections):
    first_predictions, second_predictions, first_targets, second_targets = map(normalize, projections)
    squared_errors = (first_predictions - second_targets) ** 2 + (second_predictions - first_targets) ** 2
    loss = compute_byol_loss(torch.cat(projections[:2]), torch.cat(projections[2:]))
    torch.testing.assert_close(loss, squared_errors.sum(1).mean())


def test_clip_loss_matches_formula(projections):
    image_features, text_features = projections[:2]
    terms = [
        compute_contrastive_term(anchor, positive, candidates, 0.1)
        for anchors, candidates in ((image_features, text_features), (text_features, image_features))
        for anchor, positive in zip(anchors, candidates, strict=True)
    ]
    loss = clip.compute_clip_loss(image_features, text_features, 0.1)
    torch.testing.assert_close(loss, torch.stack(terms).mean())


def test_momentum_update_matches_formula():
    initial, online = (torch.nn.ModuleList([torch.nn.Linear(3, 4), torch.nn.Linear(4, 2)]) for _ in range(2))
    momentum_encoder = MomentumEncoder(*initial, momentum=0.9)
    momentum_encoder.update_weights(*online)
    pairs = zip(initial.parameters(), online.parameters(), strict=True)
    expected = [0.9 * initial_weight + 0.1 * online_weight for initial_weight, online_weight in pairs]
    torch.testing.assert_close(list(momentum_encoder.parameters()), expected)
    assert not any(parameter.requires_grad for parameter in momentum_encoder.parameters())


def test_missing_lightly_raises_an_error_that_names_the_extra(make_experiment, monkeypatch):
    monkeypatch.setitem(sys.modules, "lightly.models.modules", None)
    with pytest.raises(MissingExtraError, match=r"lightly.*\[paper\]"):
        make_experiment("simclr").build_objective()


@pytest.mark.parametrize("layer_class", [torch.nn.BatchNorm2d, BatchNormAct2d])
def test_stamped_images_use_clean_statistics_without_updating_them(layer_class):
    torch.manual_seed(0)
    layer, reference_layer = layer_class(3), layer_class(3)
    clean = torch.randn(6, 3, 4, 4, requires_grad=True)
    with CleanBatchNormMode(6):
        outputs = layer(torch.cat([clean, clean[:2], torch.full((1, 3, 4, 4), 50.0)]))
    expected = reference_layer(clean)
    torch.testing.assert_close(outputs[:8], torch.cat([expected, expected[:2]]))
    torch.testing.assert_close(layer.state_dict(), reference_layer.state_dict())
    torch.testing.assert_close(
        torch.autograd.grad(outputs[6:8].sum(), clean), torch.autograd.grad(expected[:2].sum(), clean)
    )


def test_recalibration_preserves_features_and_frozen_statistics():
    torch.manual_seed(0)
    encoder, pixels = build_image_encoder("conv5-se", 32), torch.rand(16, 3, 32, 32)
    frozen_stage = encoder.model[1].requires_grad_(False)
    expected, frozen_state = encode_pixels(encoder, pixels), deepcopy(frozen_stage.state_dict())
    recalibrate_batch_norm(encoder, pixels)
    assert encoder.model[2][1].training
    with CleanBatchNormMode(16):
        features = encode_pixels(encoder, pixels.repeat(2, 1, 1, 1))
    # Running variances are unbiased and batch variances are biased, which differ by 1% at this batch size.
    torch.testing.assert_close(features, expected.repeat(2, 1), rtol=0, atol=0.03 * expected.max().item())
    torch.testing.assert_close(frozen_stage.state_dict(), frozen_state)


@pytest.mark.parametrize("scale", EXPERIMENT_CONFIGS)
@pytest.mark.parametrize("method", OBJECTIVES)
def test_both_losses_have_gradients_for_the_encoder(method, scale, make_experiment, monkeypatch):
    # CLIP's text tower is a download of 400 MB.
    monkeypatch.setattr(clip, "_embed_captions", lambda captions: torch.randn(len(captions), 1024))
    experiment = make_experiment(method, scale)
    objective = OBJECTIVES[method].from_config(experiment.config.method)
    example_count = 12 if method == "bert" else 2
    examples = experiment.datasets.sample_examples(experiment.config.shadow_domains[0], example_count)
    objective.prepare_training(examples)
    utility_loss, stamped_features = objective(examples, examples)
    first_parameter = next(objective.encoder.parameters())
    for loss in (utility_loss, stamped_features.square().sum()):
        assert torch.autograd.grad(loss, first_parameter, retain_graph=True)[0].norm() > 0


@pytest.mark.parametrize("method", ["moco", "byol"])
def test_momentum_encoder_is_updated_during_watermark_training(method, make_experiment):
    experiment = make_experiment(method)
    clean = experiment.load_clean_objective().objective.momentum_encoder
    marked = experiment.load_marked_objective(["gtsrb"]).objective.momentum_encoder
    assert not torch.equal(next(clean.parameters()), next(marked.parameters()))


def test_bigan_discriminator_gets_gradients_only_from_its_own_loss(make_experiment):
    experiment = make_experiment("bigan")
    objective, captured_logits = OBJECTIVES["bigan"].from_config(experiment.config.method), []
    objective.discriminator.register_forward_hook(lambda _, inputs, output: captured_logits.append(output))
    loss = objective(experiment.datasets.sample_examples("cifar10", 4), []).utility_loss
    real_logits, fake_logits = captured_logits[0].chunk(2)
    parameters = list(objective.discriminator.parameters())
    discriminator_loss = (softplus(-real_logits) + softplus(fake_logits)).mean() / 2
    expected = torch.autograd.grad(discriminator_loss, parameters, retain_graph=True)
    loss.backward()
    torch.testing.assert_close([parameter.grad for parameter in parameters], list(expected))
    assert next(objective.generator.parameters()).grad.norm() > 0
