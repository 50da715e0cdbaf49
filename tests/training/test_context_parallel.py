"""Ranks that split a micro-batch's tokens learn what plain PyTorch learns from whole rows."""

import pytest
import torch

from distrain.cli import main
from tests.support import tiny
from tests.support.runs import Trial, assert_same_run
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
    ],
    ids=str,
)
def test_what_it_cannot_serve_is_refused(tmp_path, model_of, capsys, kind, words, said):
    assert main(["plan", *Trial(tmp_path, model_of(kind)).words(*words), "--ranks", "6"]) == 2
    assert said in capsys.readouterr().err
