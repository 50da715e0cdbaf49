"""`model.freeze`, `optim.groups` and patterns in LoRA targets, against plain PyTorch."""

import pytest
import torch
from safetensors.torch import load_file

from distrain.cli import main
from tests.support import oracle
from tests.support.runs import EPS, RATE, Trial, assert_like_oracle, assert_same_run

slow = pytest.mark.slow
GROUPS = [
    {"match": "layers.2.self_attn", "lr_scale": 3},
    {"match": ["self_attn", "norm"], "lr_scale": 0.25, "weight_decay": 2.0},
]
KEYS = {"model__freeze": ["embed_tokens", "layers.0", "layers.[12].*.o_proj"], "optim__groups": GROUPS}


def scale_and_decay(name):
    if "layers.2.self_attn" in name:
        return 3, None
    return (0.25, 2.0) if "self_attn" in name or name == "model.norm.weight" else (1, None)


def count_layers_in_backward(step, found=set()):  # noqa: B006
    for index, layer in enumerate(step.model.model.layers if step.number == 1 else ()):
        layer.mlp.register_forward_hook(lambda _, __, out, index=index: found.add(index) if out.requires_grad else None)
    return {"layers_in_backward": len(found)}


@pytest.mark.parametrize(
    ("engine", "ranks"),
    [("ddp", 1), *(pytest.param(engine, 2, marks=slow) for engine in ("ddp", "fsdp", "zero1", "zero2", "zero3"))],
)
def test_frozen_weights_and_groups_train_as_in_plain_pytorch(tmp_path, model_of, engine, ranks):
    trial = Trial(tmp_path, model_of("llama", num_hidden_layers=3), optim__weight_decay=0.5, **KEYS)
    keys = {"layout__engine": engine, "layout__find_unused_parameters": engine == "fsdp" or "auto"} if ranks > 1 else {}
    trial.train(ranks, layout__micro_tokens=50, callbacks=f"{__file__}:count_layers_in_backward", **keys)
    assert trial.status()["layers_in_backward"] == 2
    model = oracle.load(trial.model)
    frozen = [name for name, _ in model.named_parameters() if any(p in name for p in ("embed", "layers.0", "o_proj"))]
    for name in frozen:
        model.get_parameter(name).requires_grad_(False)
    figures = oracle.train(model, trial.batches(), [RATE] * 3, decay=0.5, eps=EPS, scale_and_decay=scale_and_decay)
    assert_like_oracle(trial, model, figures)
    assert not [key for key in trial.saved_state() if key.endswith(tuple(frozen))]


@slow
def test_they_resume_on_another_engine(tmp_path, model_of):
    whole, broken = (Trial(tmp_path / name, model_of("llama", num_hidden_layers=3), **KEYS) for name in "ab")
    broken.train(2, layout__engine="zero3", train__stop_at_step=1).train()
    assert_same_run(broken, whole.train(), exactly=False)


def test_patterns_choose_adapters_and_lora_plus_moves_lora_b_further(tmp_path, model_of):
    keys = {"model__lora": {"rank": 2, "targets": ["layers.1.mlp", "layers.0.*.[qv]_proj"]}, "train__steps": 1}
    plain = Trial(tmp_path / "plain", model_of("llama"), **keys).train().weights()
    keys |= {"optim__groups": {"match": "lora_B", "lr_scale": 16}, "model__freeze": "layers.0.*.v_proj"}
    faster = Trial(tmp_path / "faster", model_of("llama"), optim__max_grad_norm=None, **keys).train().weights()
    adapted = {name.split("layers.")[1].partition(".lora")[0] for name in faster}
    assert adapted == {
        "0.self_attn.q_proj",
        "0.self_attn.v_proj",
        "1.mlp.up_proj",
        "1.mlp.gate_proj",
        "1.mlp.down_proj",
    }
    for name in (name for name in faster if "lora_B" in name):
        ratio = faster[name].norm() / plain[name].norm()
        assert ratio == (0 if "v_proj" in name else pytest.approx(16, rel=0.1))


def test_a_frozen_tensor_of_a_new_model_is_saved_and_a_tied_head_freezes_the_embedding(tmp_path, model_of):
    trial = Trial(tmp_path, None, model__config=model_of("qwen3"), model__freeze="lm_head")
    first = trial.train(train__stop_at_step=1).saved_state()["weights/model.embed_tokens.weight"]
    assert torch.equal(load_file(trial.train().out / "final/model.safetensors")["model.embed_tokens.weight"], first)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"model__freeze": "embed_token"}, "Did you mean embed_tokens"),
        ({"model__freeze": "*"}, "Narrow model.freeze"),
        ({"optim__groups": [{"match": "lora_B"}]}, "optim.groups.0.match: 'lora_B' matches no"),
        ({"optim__groups": [{"match": "mlp"}, {"match": "up_proj"}]}, "only weights of an earlier group"),
    ],
)
def test_a_pattern_without_effect_is_refused(tmp_path, model_of, capsys, keys, words):
    assert words in Trial(tmp_path, model_of("llama")).refusal(capsys, **keys)


def test_inspect_shows_the_groups(tmp_path, model_of, capsys):
    assert main(["inspect", *Trial(tmp_path, model_of("llama", num_hidden_layers=3), **KEYS).words()]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert next(line for line in lines if line.startswith("layers.2.self_attn")).split()[1:4] == ["2,048", "0.03", "0"]
    assert "frozen: model.embed_tokens.weight" in lines
