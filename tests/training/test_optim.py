import pytest
import torch
import transformers

from distrain import OptimConfig
from distrain.optim.muon import Muon
from distrain.optim.schedule import Schedule


def rates(steps=20, **keys):
    schedule = Schedule(OptimConfig(lr=1, **keys), steps)
    return [schedule.lr(step) for step in range(1, steps + 1)]


@pytest.mark.parametrize(
    ("ours", "theirs"), [("cosine", "cosine"), ("linear", "linear"), ("constant", "constant_with_warmup")]
)
def test_after_warm_up_the_rates_are_those_of_transformers(ours, theirs):
    stock = transformers.get_scheduler(theirs, torch.optim.SGD([torch.zeros(1)], lr=1), 4, 20).lr_lambdas[0]
    assert rates(schedule=ours, warmup_ratio=0.2) == pytest.approx([0.25, 0.5, 0.75, 1, *map(stock, range(4, 20))])


def test_wsd_and_a_floor():
    assert rates(8, schedule="wsd", warmup_steps=2, decay_steps=4, min_lr_ratio=0.2) == pytest.approx(
        [0.5, 1, 1, 1, 1, 0.8, 0.6, 0.4]
    )
    assert rates(5, schedule="linear", decay_steps=2, min_lr_ratio=0.5) == [1, 0.75, 0.5, 0.5, 0.5]


def test_a_warm_up_longer_than_the_run_is_shortened():
    assert rates(4, warmup_steps=100) == [0.25, 0.5, 0.75, 1]


def test_muon_is_torchs_on_matrices_and_adamw_on_the_rest():
    torch.manual_seed(0)
    ours = [torch.randn(2, 12, 8), torch.randn(8)]
    theirs = [*(matrix.clone() for matrix in ours[0]), ours[1].clone()]
    settings, start = {"lr": 0.1, "weight_decay": 0.1}, ours[0].clone()
    optimizers = [
        Muon(
            [{"params": ours}],
            {ours[0]: lambda function, whole: function(whole)},
            betas=(0.9, 0.999),
            eps=1e-8,
            **settings,
        ),
        torch.optim.Muon(theirs[:2], adjust_lr_fn="match_rms_adamw", **settings),
        torch.optim.AdamW(theirs[2:], **settings),
    ]
    for _ in range(3):
        for tensor in ours:
            tensor.grad = torch.randn_like(tensor)
        for tensor, gradient in zip(theirs, [*ours[0].grad, ours[1].grad], strict=True):
            tensor.grad = gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (ours[0] - torch.stack(theirs[:2])).norm() < 0.03 * (ours[0] - start).norm()  # torch iterates in bf16
    torch.testing.assert_close(ours[1], theirs[2])
