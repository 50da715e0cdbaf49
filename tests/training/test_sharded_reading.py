"""Under a sharded engine a rank reads about its share of the weights and the optimizer state, once."""

import sys

import pytest
import safetensors

from distrain.checkpoint.format import Checkpoint
from distrain.cli import main
from tests.support.ranks import Ranks
from tests.support.runs import Trial

RANKS = 4


class Counting:
    """Stands for an open safetensors file, or a slice of one, and adds up the bytes of the tensors that it gives."""

    total = 0

    def __init__(self, inner):
        self.inner = inner

    def __enter__(self):
        return Counting(self.inner.__enter__())

    def __exit__(self, *error):
        return self.inner.__exit__(*error)

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def get_slice(self, name):
        return Counting(self.inner.get_slice(name))

    def get_tensor(self, name):
        return self.counted(self.inner.get_tensor(name))

    def __getitem__(self, index):
        return self.counted(self.inner[index])

    def counted(self, tensor):
        Counting.total += tensor.nbytes
        return tensor


def bytes_read(words):
    for name, module in list(sys.modules.items()):
        if name.startswith("distrain") and hasattr(module, "safe_open"):
            module.safe_open = lambda *arguments: Counting(safetensors.safe_open(*arguments))
    read_range = Checkpoint.read_range
    Checkpoint.read_range = lambda *arguments: Counting(None).counted(read_range(*arguments))
    assert main(words) == 0
    return [Counting.total]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "limit"),
    [
        ({"layout__engine": "fsdp", "layout__expert_parallel": 2}, 1.1),
        ({"layout__engine": "fsdp", "model__quantize": "nf4", "model__lora": {"rank": 4}}, 1.1),
        ({"layout__engine": "zero3", "train__precision": "bf16"}, 1.1),
        ({"layout__engine": "zero2"}, 1.5),
    ],
    ids=str,
)
def test_bytes_read_at_a_start_and_at_a_resume(tmp_path, model_of, keys, limit):
    trial = Trial(tmp_path, model_of("qwen3_moe"), train__steps=9, **keys)
    base = (trial.model / "model.safetensors").stat().st_size
    at_start = max(Ranks(RANKS, bytes_read, trial.words(train__stop_at_step=1)).results())[0]
    needed = sum(tensor.nbytes for tensor in trial.saved_state().values()) + base * ("model__lora" in keys)
    at_resume = max(Ranks(RANKS, bytes_read, trial.words(train__stop_at_step=2)).results())[0]
    print(f"{keys}: {at_start / (base / RANKS):.2f} and {at_resume / (needed / RANKS):.2f} times the share")
    assert 0.9 < at_start / (base / RANKS) < limit
    assert 0.9 < at_resume / (needed / RANKS) < limit
