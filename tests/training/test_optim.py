import math
from unittest import mock

import pytest
import torch
import transformers

from distrain import OptimConfig, load_recipe
from distrain.cli import main
from distrain.optim import muon
from distrain.optim.muon import Muon, MuonMatrices
from distrain.optim.schedule import Schedule
from distrain.runtime.world import join
from distrain.training.setup import build, plan, prepare
from tests.support.ranks import Ranks
from tests.support.runs import Trial, assert_same_run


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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_muon_is_torchs_on_matrices_and_adamw_on_the_rest(dtype):
    torch.manual_seed(0)
    ours = [torch.randn(2, 12, 8), torch.randn(8)]
    theirs = [*(matrix.clone() for matrix in ours[0]), ours[1].clone()]
    settings, start = {"lr": 0.1, "weight_decay": 0.1}, ours[0].clone()
    matrices = MuonMatrices({ours[0]: ours[0].shape}, torch.device("cpu"), dtype)
    optimizers = [
        Muon([{"params": ours}], matrices, betas=(0.9, 0.999), eps=1e-8, **settings),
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


@pytest.mark.parametrize(("precision", "limit"), [("bf16", 0.25), ("fp16", 0.25), ("fp16", None)])
def test_fused_adamw_unscales_and_clips_by_itself(tmp_path, model_of, monkeypatch, precision, limit):
    monkeypatch.delattr(torch, "_foreach_mul_")
    trial = Trial(tmp_path, model_of("llama"), train__steps=1, train__precision=precision, optim__max_grad_norm=limit)
    moments = [state for key, state in trial.train().saved_state().items() if "/exp_avg/" in key]
    norm = torch.cat([moment.flatten() for moment in moments]).norm() / (1 - 0.9)
    assert norm == pytest.approx(limit or trial.steps()[0]["grad_norm"], rel=1e-5)


def test_fused_adamw_skips_by_itself(tmp_path, model_of):
    file, *overrides = Trial(tmp_path, model_of("llama"), train__precision="bf16").words()
    job = prepare(load_recipe(file, overrides), world := join(1))
    built = build(job, plan(job, world), world)
    engine, loader = built.engine, built.loader

    def state_after_a_step(loss_scale):
        engine.accumulate(loader.collate([job.corpus.train.row(1)]), None, loss_scale, last=True)
        assert math.isfinite(engine.update(0.1, 1.0)) == math.isfinite(loss_scale)
        counts = [state["step"].clone() for state in engine.optimizer.state.values()]
        return [*counts, *(shard.values.clone() for shard in engine.trained_shards(saving=True))]

    before = state_after_a_step(1.0)
    for loss_scale in (math.nan, math.inf):
        torch.testing.assert_close(state_after_a_step(loss_scale), before, atol=0, rtol=0)


def train_and_list_iterations(words):
    """The dtype and the number of matrices of each Newton-Schulz call on this rank."""
    with mock.patch.object(muon, "orthogonalise", wraps=muon.orthogonalise) as spy:
        assert main(words) == 0
    return [(update.dtype, update.shape[:-2].numel()) for (update,), _ in spy.call_args_list]


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float32)])
def test_muon_iterates_in_bf16_in_a_bf16_run(tmp_path, model_of, precision, dtype):
    trial = Trial(tmp_path, model_of("llama"), optim__name="muon", train__precision=precision)
    assert set(train_and_list_iterations(trial.words())) == {(dtype, 1)}
    assert trial.steps()[-1]["loss"] < trial.steps()[0]["loss"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (3, {"layout__engine": "ddp"}),
        (3, {"layout__engine": "fsdp"}),
        (4, {"layout__shard_ranks": 2, "layout__expert_parallel": 2}),
    ],
    ids=str,
)
def test_muon_iterates_on_each_matrix_on_one_rank_only(tmp_path, model_of, ranks, layout):
    alone, split = (Trial(tmp_path / name, model_of("qwen2_moe"), optim__name="muon") for name in ("alone", "split"))
    per_step = sum(count for _, count in train_and_list_iterations(alone.words())) / 3
    by_rank = Ranks(ranks, train_and_list_iterations, split.words(**layout)).results()
    shares = [sum(count for _, count in calls) / 4 / per_step for calls in by_rank]  # the dummy step is a fourth
    assert sum(shares) == pytest.approx(1) and max(shares) < 1.6 / ranks
    assert_same_run(split, alone, exactly=False)
