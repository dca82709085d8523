import pytest
import torch
from torch import nn

from sslwm import SslwmError
from sslwm.training.checkpoints import CheckpointStore
from sslwm.training.loop import CheckpointConfig, LoopConfig, run_training_loop


def make_scalar():
    parameter = nn.Parameter(torch.zeros(()))
    return parameter, torch.optim.SGD([parameter], lr=1)


def test_the_schedule_scales_the_peak_rate_of_each_group():
    slow, fast = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()))
    optimizer = torch.optim.SGD([{"params": [slow], "lr": 1}, {"params": [fast], "lr": 10}])
    values = []
    run_training_loop(
        optimizer,
        lambda _: [-slow - fast],
        LoopConfig(8, warmup_fraction=0.25, decay_fraction=0.5),
        after_step=lambda _: values.append(slow.item()),
    )
    assert torch.tensor([0, *values]).diff().tolist() == [0.5, 1, 1, 1, 1, 0.75, 0.5, 0.25]
    assert fast.item() == 10 * slow.item()


@pytest.mark.parametrize(("max_grad_norm", "expected"), [(None, -10), (2, -4)])
@torch.no_grad()
def test_the_losses_of_a_step_are_summed_and_then_clipped(max_grad_norm, expected):
    parameter, optimizer = make_scalar()
    config = LoopConfig(2, max_grad_norm=max_grad_norm)
    run_training_loop(optimizer, lambda _: (scale * parameter for scale in (2, 3)), config)
    assert parameter.item() == pytest.approx(expected) and parameter.grad is None


def test_several_optimizers_alternate_and_each_receives_only_its_own_loss():
    (first, first_optimizer), (second, second_optimizer) = make_scalar(), make_scalar()

    def compute_losses(_):
        yield 2 * first + 100 * second
        yield first.detach() * second + 100 * first

    run_training_loop([first_optimizer, second_optimizer], compute_losses, LoopConfig(1))
    assert (first.item(), second.item(), first.grad, second.grad) == (-2, 2, None, None)


def test_check_finite_stops_before_the_parameters_are_updated():
    parameter, optimizer = make_scalar()
    config = LoopConfig(5, check_finite=True, description="Training SimCLR")
    with pytest.raises(SslwmError, match="Training SimCLR diverged: loss=nan at step 2"):
        run_training_loop(optimizer, lambda step: [parameter * (torch.nan if step == 2 else 1)], config)
    assert parameter.item() == -2


def test_a_resumed_run_equals_an_uninterrupted_one(tmp_path):
    def train_model(name, interrupt_at=None):
        torch.manual_seed(0)
        model, steps = nn.Linear(3, 1), []

        def compute_losses(step):
            if step == interrupt_at:
                raise KeyboardInterrupt
            steps.append(step)
            yield model(torch.randn(4, 3, generator=torch.Generator().manual_seed(step))).square().mean()

        run_training_loop(
            torch.optim.Adam(model.parameters(), 0.1),
            compute_losses,
            LoopConfig(12, warmup_fraction=0.5, decay_fraction=0.5),
            checkpoint=CheckpointConfig(CheckpointStore(tmp_path), name, model, 0, step_multiple=4),
        )
        return model.state_dict(), steps

    with pytest.raises(KeyboardInterrupt):
        train_model("interrupted", interrupt_at=7)
    state, steps = train_model("interrupted")
    assert steps == list(range(4, 12))
    torch.testing.assert_close(state, train_model("uninterrupted")[0], atol=0, rtol=0)
