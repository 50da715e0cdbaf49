"""The seam between the language model and an objective, and ranks agreeing on their kernels."""

import os
from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F

from distrain import load_recipe
from distrain.cli import main
from distrain.kernels import linear_cross_entropy, registry
from distrain.kernels.base import Unsupported
from distrain.objectives.causal_lm import CausalLM
from distrain.runtime.hardware import default_device
from distrain.runtime.world import World
from distrain.training import setup
from tests.support import oracle
from tests.support.ranks import Ranks
from tests.support.runs import RATE, Trial, assert_like_oracle

slow = pytest.mark.slow


def focal(log_probs):
    return (-((1 - log_probs.exp()) ** 2) * log_probs * log_probs.detach().cos()).sum()


class PerRow(CausalLM):
    """A loss whose gradient differs by token, as a mean over rows."""

    def count(self, rows):
        return {"rows": len(rows), **super().count(rows)}

    def loss(self, batch, counts):
        total = focal(self.language_model.log_probs(batch))
        return total / counts["rows"], {"cross_entropy": total.detach(), "twice": 2 * total.detach()}

    def step_metrics(self, sums, counts):
        return {"loss": sums["cross_entropy"] / counts["rows"], "twice": sums["twice"] / counts["rows"]}


def train_per_row(words):
    setup.CausalLM = PerRow
    linear_cross_entropy.CHUNK_LOGITS.update(cpu=2000, cuda=2000)  # several chunks
    return main(words)


@slow
@pytest.mark.parametrize(
    ("engine", "kind"), [("ddp", "gemma2"), ("fsdp", "qwen3"), ("zero2", "phi"), ("zero3", "llama")]
)
def test_another_objective_needs_no_change_to_an_engine_or_the_loop(tmp_path, model_of, engine, kind):
    trial = Trial(tmp_path, model_of(kind), optim__name="sgd", optim__max_grad_norm=None, train__steps=1)
    Ranks(2, train_per_row, trial.words(layout__engine=engine, layout__micro_tokens=50)).results()
    model, loss = oracle.load(trial.model), 0
    for row in trial.rows:
        logits, labels = model(torch.tensor([row["input_ids"]])).logits[0, :-1], torch.tensor(row["labels"][1:])
        loss += focal(-F.cross_entropy(logits, labels, reduction="none")[labels != -100]) / len(trial.rows)
    loss.backward()
    torch.optim.SGD(model.parameters(), RATE).step()
    (line,) = trial.steps()
    assert (line["loss"], line["twice"]) == pytest.approx((loss.item(), 2 * loss.item()), rel=2e-4)
    torch.testing.assert_close(oracle.load(trial.out / "final").state_dict(), model.state_dict(), atol=2e-5, rtol=0)


def started(trial, **keys):
    world, words = World(default_device()), trial.words(**keys)
    job = setup.prepare(load_recipe(words[0], words[1:]), world)
    engine, loader = setup.build(job, setup.plan(job, world), world)
    return job, engine, next(loader.micro_batches(loader.load(job.corpus.train, job.corpus.train.pick(0, 4))))


@pytest.mark.skipif(torch.cuda.is_available(), reason="a failed assertion on a GPU ends the process's CUDA context")
def test_scaling_the_fused_cross_entropy_afterwards_is_an_error_not_a_wrong_gradient(tmp_path, model_of, monkeypatch):
    _, engine, batch = started(Trial(tmp_path, model_of("llama")))
    loss = CausalLM.loss
    monkeypatch.setattr(CausalLM, "loss", lambda *given: (0.5 * (found := loss(*given))[0], found[1]))
    with pytest.raises(RuntimeError, match="scaled after"):
        engine.accumulate(batch, None, 1.0, last=True)


@torch.no_grad()
def test_pefts_switch_disables_the_adapters(tmp_path, model_of):
    job, engine, batch = started(Trial(tmp_path, model_of("qwen3_moe")), model__lora={"rank": 2, "experts": True})
    model = engine.objective.language_model
    base = model.log_probs(batch)
    for tensor in job.lazy_model.trainable.values():
        tensor.normal_()
    assert not torch.allclose(model.log_probs(batch), base)
    for layer in model.modules():
        if hasattr(layer, "lora_A"):
            layer.enable_adapters(False)
    torch.testing.assert_close(model.log_probs(batch), base)


def train_with_a_faulty_kernel_on_each_rank(words):
    def fail(*_):
        raise Unsupported(f"a fault on rank {os.environ['RANK']}")

    faulty = ["experts", "head"][int(os.environ["RANK"])]
    registry.KERNELS = [replace(kernel, check=fail) if kernel.part == faulty else kernel for kernel in registry.KERNELS]
    return main(words)


@slow
def test_ranks_that_fail_different_checks_take_the_kernels_that_all_passed(tmp_path, model_of):
    trial = Trial(tmp_path, model_of("qwen3_moe"), optim__name="sgd", moe__balance="none")
    Ranks(2, train_with_a_faulty_kernel_on_each_rank, trial.words()).results()
    got = trial.status()["setup"]
    assert [got["kernels"][part] for part in ("batches", "experts", "head")] == ["flat", "stock", "stock"]
    assert all(any(f"a fault on rank {rank}" in note for note in got["notes"]) for rank in (0, 1))
    model = oracle.load(trial.model)
    assert_like_oracle(trial, model, oracle.train(model, trial.batches(), [RATE] * 3, sgd=True))
