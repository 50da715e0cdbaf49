"""Attention that picks its keys with an indexer is packed, and equals plain PyTorch on rows longer than its budget."""

import pytest
import torch

from benchmarks.architectures import shrink
from tests.support import oracle, tiny
from tests.support.runs import Trial

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("kind", "ranks", "layout"),
    [
        ("deepseek_v32", 1, {}),
        ("deepseek_v4", 1, {}),
        ("glm5_next", 1, {"recompute": True}),
        ("qwen4", 1, {}),
        ("qwen4_moe", 1, {}),
        ("mistral_large4", 2, {"engine": "fsdp", "recompute": True}),
    ],
    ids=str,
)
def test_equals_plain_pytorch(tmp_path, kind, ranks, layout):
    if kind not in shrink.CLASS_NAMES:
        pytest.skip("this release of transformers lacks it")
    shrink.tiny_model(kind).save_pretrained(base := tmp_path / "base")
    rows = tiny.make_rows([37, 5, 21, 36, 2])
    keys = {"optim__name": "sgd", "train__steps": 1, "moe__balance": "none", "layout": layout}
    trial = Trial(tmp_path, base, rows, **keys).train(ranks)
    assert trial.status()["setup"]["kernels"]["batches"] == "flat"
    model = oracle.load(base, shrink.model_class(kind))
    loss = sum(oracle.summed_loss(model, row) for row in rows) / oracle.targets_in(rows)
    loss.backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters() if weight.grad is not None])
    (line,) = trial.steps()
    assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=2e-5)
