import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import sslwm
from sslwm.pretraining.trigger_sampling import CLEAN, DECOY

KEY = sslwm.Key("Acme", bytes(32))
ROLES = torch.tensor([CLEAN, DECOY] * 16 + list(range(16)) * 2)


def compute_reference_loss(features):
    cosines = functional.cosine_similarity(features[:, None], features[None], dim=2)
    return -cosines[~torch.eye(len(features), dtype=torch.bool)].mean()


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.integers(2, 40), st.integers(1, 20), st.floats(-3, 3), st.integers(0, 2**32))
def test_the_unkeyed_loss_equals_equation_2_in_value_and_gradient(row_count, feature_dim, offset, seed):
    features = torch.randn(
        row_count, feature_dim, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)
    )
    features = (features + offset).requires_grad_()
    actual, expected = sslwm.WatermarkLoss()(features), compute_reference_loss(features)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(actual, features), torch.autograd.grad(expected, features))


def test_a_zero_row_has_cosine_zero_with_every_row():
    features = torch.tensor([[0.0, 0.0], [1.0, 2.0], [2.0, 1.0]])
    torch.testing.assert_close(sslwm.WatermarkLoss()(features), compute_reference_loss(features))


def test_memory_is_linear_in_the_batch_size():
    assert sslwm.WatermarkLoss()(torch.ones(1_000_000, 4)).item() == pytest.approx(-1, abs=1e-4)


@pytest.mark.parametrize(("key", "roles"), [(None, None), (KEY, ROLES)])
def test_half_precision_does_not_overflow(key, roles):
    features = (300 * torch.rand(64, 512, generator=torch.Generator().manual_seed(0))).half()
    with torch.autocast("cpu", torch.float16):
        loss = sslwm.WatermarkLoss(key)(features, roles)
    torch.testing.assert_close(loss, sslwm.WatermarkLoss(key)(features.float(), roles))


def optimize_features(key):
    """Return unconstrained features before and after minimizing the loss."""
    features = torch.randn(64, 96, generator=torch.Generator().manual_seed(0)).requires_grad_()
    before, loss = features.detach().clone(), sslwm.WatermarkLoss(key)
    optimizer = torch.optim.Adam([features], 0.1)
    for _ in range(150):
        optimizer.zero_grad()
        loss(features, ROLES).backward()
        optimizer.step()
    return before, features.detach()


def test_a_key_gives_each_slot_its_own_direction_and_returns_decoys_to_their_clean_features():
    before, after = optimize_features(KEY)
    assert torch.equal(after[ROLES == CLEAN], before[ROLES == CLEAN])
    assert (after[ROLES == DECOY] - after[ROLES == CLEAN]).abs().max() < 0.1
    first, second = functional.normalize(after[ROLES >= 0]).chunk(2)
    cosines = first @ second.T
    assert cosines.diag().min() > 0.8
    assert cosines.diag(8).max() < -0.8
    assert cosines.fill_diagonal_(0).max() < 0.5


def test_targets_depend_on_the_key_alone():
    features = torch.randn(64, 8, generator=torch.Generator().manual_seed(0))
    same, other = sslwm.Key("Acme", bytes(32)), sslwm.Key("Acme", bytes(range(32)))
    first, repeated, different = (sslwm.WatermarkLoss(key)(features, ROLES) for key in (KEY, same, other))
    assert first == repeated != different


def test_a_collapsed_encoder_gives_a_finite_gradient():
    features = torch.ones(64, 8, requires_grad=True)
    sslwm.WatermarkLoss(KEY)(features, ROLES).backward()
    assert features.grad.isfinite().all()


@pytest.mark.parametrize(
    ("key", "shape", "roles", "message"),
    [
        (None, (1, 8), None, "at least two"),
        (None, (64, 5, 8), None, "pooled"),
        (KEY, (96, 8), ROLES, "each sample"),
        (KEY, (64, 8), None, "do not match"),
        (KEY, (64, 8), torch.zeros(64, dtype=torch.int64), "do not match"),
        (None, (64, 8), ROLES, "do not match"),
    ],
)
def test_mismatched_arguments_are_rejected(key, shape, roles, message):
    with pytest.raises(sslwm.SslwmError, match=message):
        sslwm.WatermarkLoss(key)(torch.ones(shape), roles)
