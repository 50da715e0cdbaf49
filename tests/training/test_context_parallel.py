"""Ranks that split a micro-batch's tokens learn what plain PyTorch learns from whole rows."""

import pytest
import torch

from distrain import load_recipe
from distrain.cli import main
from distrain.planner import activations
from distrain.runtime.world import join
from distrain.training.setup import build, plan, prepare
from tests.models.test_tuning import LORA, with_adapter
from tests.support import oracle, tiny
from tests.support.ranks import Ranks
from tests.support.runs import EPS, RATE, Trial, assert_like_oracle, assert_same_run
from tests.training.test_long_rows import ALL, assert_resolved
from tests.training.test_splitting import compare, trial_of

pytestmark = pytest.mark.slow
CASES = {
    "2 of 2, sinks and a window": ("gpt_oss", 2, {"context_parallel": 2, "engine": "ddp"}),
    "2 of 4, HSDP and experts": ("qwen2_moe", 4, {"context_parallel": 2, "shard_ranks": 2, "expert_parallel": 2}),
    "4 of 4, on 2 KV heads": ("qwen3", 4, {"context_parallel": 4, "engine": "fsdp"}),
}


@pytest.mark.parametrize("case", CASES)
def test_it_equals_plain_pytorch(tmp_path, model_of, case):
    kind, ranks, layout = CASES[case]
    keys = {f"layout__{key}": value for key, value in layout.items()} | {"layout__micro_tokens": 15}
    keys |= ALL | {"layout__tile_tokens": 9} if kind == "qwen3" else {}
    trial = trial_of(tmp_path, model_of, kind).train(ranks, **keys)
    compare(trial)
    assert_resolved(trial, keys)


def test_with_bias_balancing_it_resumes_without_it_and_with_it_again(tmp_path, model_of):
    trial = trial_of(tmp_path, model_of, "deepseek_v3")
    trial.keys |= {"moe__balance": "bias", "moe__bias_rate": 0.05}
    trial.train(2, layout__context_parallel=2, layout__expert_parallel=2, train__stop_at_step=1)
    trial.train(train__stop_at_step=2).train(2, layout__context_parallel=2)
    compare(trial, bias_rate=0.05)


def test_lora_with_soft_capping_equals_stock_peft(tmp_path, model_of):
    start = Trial(tmp_path / "start", model_of("gemma2"), model__lora=LORA, train__steps=1).train(optim__lr=0)
    trial = Trial(tmp_path, model_of("gemma2"), model__lora=LORA).train(2, layout__context_parallel=2)
    model = with_adapter(start, is_trainable=True)
    assert_like_oracle(trial, model, oracle.train(model, trial.batches(), [RATE] * 3, eps=EPS), tolerance=5e-4)
    torch.testing.assert_close(with_adapter(trial).state_dict(), model.state_dict(), atol=5e-4, rtol=0)


def peaks_of_a_pass(trial):
    """The most bytes in live tensors during one row's forward and backward, whole and then split."""
    world, peaks = join(2), []
    for size in (1, 2):
        words = trial.words(layout__context_parallel=size)
        job = prepare(load_recipe(words[0], words[1:]), world)
        built = build(job, plan(job, world), world)
        engine, loader = built.engine, built.loader
        job.lazy_model.model.get_input_embeddings().sparse = False  # a sparse gradient has no storage to count
        batch = loader.collate([job.corpus.train.row(0)])
        with activations._LiveBytes() as live:  # the profiler would miss what gloo's threads free
            engine.accumulate(batch, None, 1.0, last=True)
        peaks.append(live.peak)
    return peaks


@pytest.mark.parametrize("recompute", [False, True])
def test_two_ranks_nearly_halve_the_activations(tmp_path, model_of, recompute):
    model = model_of("qwen3", num_hidden_layers=4, intermediate_size=192, max_position_embeddings=4096)
    trial = Trial(tmp_path, model, tiny.make_rows([4096]), data__max_length=4096, layout__recompute=recompute)
    for whole, split in Ranks(2, peaks_of_a_pass, trial).results():
        assert 0.45 < split / whole < 0.6


def test_qlora_resumes_without_it_as_the_same_run(tmp_path, model_of):
    """One group has no row at all, and the other's ranks do not all have a token to learn."""
    keys, rows = {"model__quantize": "nf4", "model__lora": {"rank": 2}}, tiny.make_rows([41])
    rows[0]["labels"][:30] = [-100] * 30
    whole, split = (Trial(tmp_path / name, model_of("mistral"), rows, **keys) for name in ("whole", "split"))
    split.train(4, layout__context_parallel=2, layout__engine="fsdp", train__stop_at_step=2).train()
    assert_same_run(split, whole.train(), exactly=False)
    torch.testing.assert_close(split.weights(), whole.weights(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("kind", "words", "said"),
    [
        ("llama", ["layout.context_parallel=5"], "must divide the number of ranks"),
        ("llama", ["layout.context_parallel=3"], "that works is layout.context_parallel=2"),
        ("llama", ["layout.context_parallel=2", "layout.engine=zero3"], "that works is layout.engine=fsdp"),
        ("llama", ["layout.context_parallel=2", "layout.kernels.batches=false"], "padded path"),
        ("lfm2", ["layout.context_parallel=2"], "Lfm2ShortConv must see whole documents"),
        ("qwen3_5_text", ["layout.context_parallel=2"], "null, with tiles and offloaded activations"),
    ],
    ids=str,
)
def test_what_it_cannot_serve_is_refused(tmp_path, model_of, capsys, kind, words, said):
    assert main(["plan", *Trial(tmp_path, model_of(kind)).words(*words), "--ranks", "6"]) == 2
    assert said in capsys.readouterr().err
