"""A step waits for the GPU once, or as docs/performance.md lists. `gpu.train` fails on any other sync."""

import pytest
import torch

from benchmarks.architectures.syncs import syncs_of
from distrain.kernels.host_values import with_host_values
from tests.support import gpu
from tests.support.runs import Trial

pytestmark = pytest.mark.gpu
BF16 = {"train__precision": "bf16", "moe__balance": "none"}


@pytest.mark.parametrize("kind", ["qwen3_5_text", "qwen3_next", "lfm2", "nemotron_h", "bamba", "deepseek_v32", "mpt"])
def test_hybrid_sparse_and_padded_models_add_none(kind):
    assert syncs_of(kind) == []


def test_experts_with_a_loop_of_their_own_run_in_bf16_and_sync_in_their_own_code():
    assert gpu.by_file(syncs_of("dbrx")).keys() == {"transformers/models/dbrx/modeling_dbrx.py"}


def test_a_mask_is_tested_on_the_host_and_is_otherwise_plain():
    on_host = torch.tensor([[1, 1, 1], [1, 0, 0]])
    mask = with_host_values(on_host.cuda(), on_host)
    with gpu.host_syncs() as places:
        answers = [bool(torch.all(mask == 1)), bool(mask[:, :1].bool().all()), mask.to("cuda").sum().item()]
        counts = mask.cumsum(1)
    assert (answers, places) == ([False, True, 4], [])
    assert type(counts) is torch.Tensor and counts.tolist() == [[1, 2, 3], [1, 1, 1]]


def test_a_padded_step_has_only_its_usual_wait(tmp_path, model_of):
    trial = Trial(tmp_path, model_of("llama"), layout__kernels__batches=False, **BF16)
    assert gpu.train(trial, dropped=["packing"]).keys() <= {gpu.USUAL_WAIT}


def test_looped_experts_wait_once_a_layer(tmp_path, model_of):
    trial = Trial(tmp_path, model_of("qwen3_moe"), train__precision="fp32", model__lora={"rank": 2, "experts": True})
    assert gpu.train(trial)["kernels/experts.py"] == 2


def test_dynamic_rope_syncs_as_listed(tmp_path, model_of):
    model = model_of("llama")
    overrides = {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}
    syncs = gpu.train(Trial(tmp_path, model, model__config_overrides=overrides, **BF16))
    assert syncs["transformers/modeling_rope_utils.py"] == 2


def test_compiled_multi_token_prediction_adds_none(tmp_path, model_of):
    keys = {"objective__mtp_weight": 0.3, "model__config_overrides": {"num_mtp_layers": 1}, "layout__compile": True}
    assert gpu.train(Trial(tmp_path, model_of("qwen3_moe"), **keys, **BF16)).keys() <= {gpu.USUAL_WAIT}
