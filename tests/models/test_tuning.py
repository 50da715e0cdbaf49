"""LoRA and quantization, against stock PEFT and bitsandbytes, and what is saved of them."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from distrain.cli import main
from tests.support import four_bit, oracle, tiny
from tests.support.own_models import IdleExperts
from tests.support.runs import EPS, RATE, Trial, assert_like_oracle, assert_same_run

slow = pytest.mark.slow
LORA = {"rank": 4, "alpha": 8}
CHATS = [
    {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
    for question, answer in [("Hi", "Yes"), ("Go?", "No")]
]


def exported(trial, *flags):
    out = trial.folder / f"exported{len(list(trial.folder.glob('exported*')))}"
    assert main(["export", str(trial.out), str(out), *flags]) == 0
    return out


def with_adapter(trial, folder=None, **options):
    return peft.PeftModel.from_pretrained(oracle.load(trial.model), str(folder or trial.out / "final"), **options)


def assert_has_the_runs_loss(model, trial, tolerance=1e-4):
    assert oracle.evaluate(model, trial.rows) == pytest.approx(trial.evaluations()[-1]["eval_loss"], abs=tolerance)


@pytest.mark.parametrize(
    ("kind", "lora"),
    [
        ("llama", {}),
        ("qwen2_moe", {}),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                ("llama", {"dora": True, "rslora": True}),
                ("llama", {"targets": ["q_proj", "lm_head"], "also_train": ["input_layernorm", "embed_tokens"]}),
                ("qwen3", {"also_train": ["embed_tokens", "lm_head"]}),
                ("gpt2", {}),
                ("deepseek_v2", {"targets": ["kv_a_proj_with_mqa", "kv_b_proj", "down_proj"]}),
                ("qwen3_moe", {"experts": True}),
                ("mixtral", {"experts": True}),
                ("gpt_oss", {"experts": True}),
            ]
        ),
    ],
    ids=str,
)
def test_lora_equals_stock_peft_and_merges(tmp_path, model_of, kind, lora):
    start = Trial(tmp_path / "start", model_of(kind), model__lora=LORA | lora, train__steps=1).train(optim__lr=0)
    assert_has_the_runs_loss(oracle.load(start.model), start)
    trial = Trial(tmp_path, model_of(kind), model__lora=LORA | lora).train(layout__micro_tokens=70)
    model = with_adapter(start, is_trainable=True)
    assert_like_oracle(trial, model, oracle.train(model, trial.batches(), [RATE] * 3, eps=EPS), tolerance=5e-4)
    assert_has_the_runs_loss(with_adapter(trial), trial)
    assert_has_the_runs_loss(oracle.load(exported(trial, "--merge")), trial)
    saved = [key for key in trial.saved_state() if key.startswith("weights/")]
    assert {key.removeprefix("weights/") for key in saved} <= trial.weights().keys()  # no base weight
    assert not any(".gate." in key or ".router." in key for key in saved)
    assert any(".experts." in key for key in saved) == ("experts" in lora)


@slow
@pytest.mark.parametrize(
    ("engine", "model"),
    [
        *[(engine, {"lora": LORA | {"also_train": ["embed_tokens", "lm_head"]}}) for engine in ("fsdp", "zero3")],
        *[(engine, {"lora": LORA | {"experts": True}}) for engine in ("fsdp", "zero3")],
        *[(engine, {"lora": LORA, "quantize": "nf4"}) for engine in ("ddp", "zero1", "zero2", "fsdp")],
        ("fsdp", {"quantize": "int8"}),
    ],
    ids=str,
)
def test_tuning_is_the_same_run_on_every_engine(tmp_path, model_of, engine, model):
    keys = {f"model__{key}": value for key, value in model.items()}
    alone = Trial(tmp_path / "alone", model_of("qwen2_moe"), **keys).train()
    trial = Trial(tmp_path / "split", model_of("qwen2_moe"), **keys).train(train__stop_at_step=1)
    trial.train(2, layout__engine=engine, layout__micro_tokens=40, layout__recompute=True)
    assert_same_run(trial, alone, exactly=False)
    if "quantize" not in model:
        assert_has_the_runs_loss(with_adapter(trial), trial)


@slow
@pytest.mark.parametrize(
    ("engine", "quantize"), [("ddp", "nf4"), ("zero1", "nf4"), ("zero2", "nf4"), ("fsdp", "nf4"), ("zero3", None)]
)
def test_lora_in_bf16_on_every_engine(tmp_path, model_of, engine, quantize):
    keys = {"model__lora": {"rank": 16}, "model__quantize": quantize, "train__steps": 2}  # large enough to be sharded
    exact = Trial(tmp_path / "exact", model_of("qwen2_moe"), **keys).train()
    trial = Trial(tmp_path / "bf16", model_of("qwen2_moe"), **keys).train(
        2, layout__engine=engine, train__precision="bf16"
    )
    for ours, theirs in zip(trial.steps(), exact.steps(), strict=True):
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx((theirs["loss"], theirs["grad_norm"]), rel=5e-2)


@pytest.mark.parametrize("quantize", ["nf4", pytest.param("fp4", marks=slow)])
@pytest.mark.parametrize("kind", ["llama", pytest.param("gpt2", marks=slow)])
def test_4_bit_weights_are_those_of_stock_bitsandbytes(tmp_path, model_of, kind, quantize):
    trial = Trial(tmp_path, model_of(kind), model__lora=LORA, model__quantize=quantize).train()
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=quantize, bnb_4bit_use_double_quant=True)
    stock = four_bit.with_weights_of(
        AutoModelForCausalLM.from_pretrained(trial.model, quantization_config=config, device_map="cpu"),
        oracle.load(trial.model),
    )
    assert_has_the_runs_loss(peft.PeftModel.from_pretrained(stock, str(trial.out / "final")), trial)
    assert_has_the_runs_loss(oracle.load(exported(trial, "--merge")), trial)


@pytest.mark.parametrize(
    ("kind", "quantize", "lora"),
    [
        ("qwen3_moe", "nf4", LORA),
        ("qwen3_moe", "int8", None),
        pytest.param("qwen3_moe", "nf4", LORA | {"experts": True}, marks=slow),
        pytest.param("gpt_oss", "int8", LORA | {"experts": True}, marks=slow),
        pytest.param("gpt_oss", "nf4", LORA | {"dora": True}, marks=slow),
    ],
    ids=str,
)
def test_fused_experts_are_quantized_too(tmp_path, model_of, kind, quantize, lora, capsys):
    trial = Trial(tmp_path, model_of(kind), model__lora=lora, model__quantize=quantize).train()
    sizes = {name: p.numel() for name, p in oracle.load(trial.model).named_parameters()}
    matrices = sum(size for name, size in sizes.items() if name.endswith(("_proj", "_proj.weight")))
    assert trial.status()["setup"]["quantized_share"] == pytest.approx(matrices / sum(sizes.values()))
    assert trial.steps()[-1]["loss"] < trial.steps()[0]["loss"]
    assert_has_the_runs_loss(oracle.load(exported(trial, "--merge")), trial)
    if not lora:
        assert f"{1 - matrices / sum(sizes.values()):.1%} of the weights: without LoRA" in capsys.readouterr().out
        assert_has_the_runs_loss(oracle.load(trial.out / "final"), trial)


@pytest.mark.parametrize(
    ("kind", "lora", "said"),
    [
        ("llama", {"targets": ["q_prj"]}, "up_proj, v_proj. Did you mean q_proj?"),
        ("qwen3_moe", {"targets": ["gate"]}, "'gate' matches no linear layer"),
        ("qwen3", {"targets": ["lm_head"]}, "'lm_head' matches no linear layer"),
        ("llama", {"also_train": ["embeddings"]}, "embed_tokens"),
        ("llama", {"experts": True}, "has no experts"),
        ("qwen3_moe", {"experts": True, "dropout": 0.1}, "no dropout"),
    ],
)
def test_lora_settings_that_cannot_work_are_refused(tmp_path, model_of, capsys, kind, lora, said):
    assert said in Trial(tmp_path, model_of(kind)).refusal(capsys, model__lora=lora)


def chat_trial(tmp_path, model, **keys):
    return Trial(tmp_path, model, CHATS, data__chat_template="chatml", train__steps=60, **keys).train()


def stock_answer(model, folder, **options):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(CHATS[0]["messages"][:1], add_generation_prompt=True, return_tensors="pt")
    return tokenizer.decode(model.generate(**prompt, **options)[0, prompt["input_ids"].shape[1] :])


@slow
@pytest.mark.parametrize("kind", ["llama", "qwen3"], ids=["untied", "tied"])
def test_a_base_model_tuned_on_chats_with_lora_stops(tmp_path, kind, capsys):
    trial = chat_trial(tmp_path, tiny.save_text_model(tmp_path / "model", kind), model__lora={"rank": 8})
    assert "<|im_end|> are made trainable" in capsys.readouterr().out
    merged, final = exported(trial, "--merge"), trial.out / "final"
    assert stock_answer(AutoModelForCausalLM.from_pretrained(merged), merged) == "Yes<|im_end|>"
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(str(final))
    assert stock_answer(adapted, final) == "Yes<|im_end|>"
    for source in (trial.out, final, merged):
        capsys.readouterr()
        assert main(["generate", str(source), "Go?"]) == 0
        assert capsys.readouterr().out == "No\n"


@slow
def test_a_fully_tuned_model_stops_where_pad_and_eos_share_an_id(tmp_path):
    model = tiny.save_text_model(tmp_path / "model")
    trial = chat_trial(tmp_path, model, model__special_tokens={"eos": "<|im_end|>", "pad": "<|im_end|>"})
    assert (
        stock_answer(AutoModelForCausalLM.from_pretrained(trial.out / "final"), trial.out / "final") == "Yes<|im_end|>"
    )


@pytest.mark.parametrize("is_unused", [True, False])
def test_the_models_own_stop_token_trains_only_if_its_row_is_like_an_unused_one(tmp_path, is_unused):
    folder = tiny.save_text_model(tmp_path / "model")
    if is_unused:
        model = oracle.load(folder)
        model.lm_head.weight.data[2] = model.lm_head.weight.data[0]
        model.save_pretrained(folder)
    trial = Trial(tmp_path, folder, [{"prompt": "a", "completion": "b"}], model__lora=LORA, train__steps=1).train()
    assert any("trainable_tokens" in name for name in trial.weights()) == is_unused


def test_new_tokens_are_saved_with_the_result(tmp_path):
    rows = [{"prompt": "a<tool>", "completion": "<tool>b"}]
    trial = Trial(tmp_path, tiny.save_text_model(tmp_path / "model"), rows, model__new_tokens=["<tool>"]).train()
    assert AutoTokenizer.from_pretrained(trial.out / "final").encode("<tool>") == [259]
    assert oracle.load(trial.out / "final").lm_head.weight.shape[0] == 260


@pytest.mark.parametrize("source", ["run", "checkpoint", "lora run", "lora checkpoint"])
@slow
def test_tuning_starts_from_an_earlier_run(tmp_path, model_of, source):
    first = Trial(tmp_path / "first", model_of("qwen2_moe"), model__lora=LORA if "lora" in source else None).train()
    path = first.out if source.endswith("run") else first.out / "checkpoints" / "step-3"
    second = Trial(tmp_path / "second", path, train__steps=1).train()
    assert second.steps()[0]["loss"] == pytest.approx(first.evaluations()[-1]["eval_loss"], rel=1e-5)
    assert_has_the_runs_loss(oracle.load(second.out / "final"), second)


def test_an_adapter_refuses_a_base_that_has_changed(tmp_path, model_of, capsys):
    base = shutil.copytree(model_of("llama"), tmp_path / "base")
    trial = Trial(tmp_path, base, model__lora=LORA).train(train__stop_at_step=1)
    tiny.save_model(base, "llama", initializer_range=0.2)
    assert "base model: its content has changed" in trial.refusal(capsys)
    assert main(["export", str(trial.out), str(tmp_path / "merged"), "--merge"]) == 2
    assert not (tmp_path / "merged").exists()


def test_a_class_of_ones_own_with_a_loss_of_its_own(tmp_path):
    keys = {"model__config": tiny.config_keys("llama", vocab_size=320), "optim__name": "sgd", "train__steps": 1}
    keys |= {"model__tokenizer": tiny.save_tokenizer(tmp_path / "tokenizer"), "optim__max_grad_norm": None}
    keys["model__model_class"] = "tests.support.own_models:IdleExperts"
    plain, own = (
        Trial(tmp_path / balance, "unused", moe__balance=balance, **keys).train() for balance in ("none", "model")
    )
    gain = "model.layers.0.mlp.gain"
    torch.testing.assert_close(plain.weights()[gain], torch.full((32,), 0.5), atol=0.005, rtol=0)  # the constructor's
    torch.testing.assert_close(own.weights()[gain], plain.weights()[gain] - RATE)
    assert own.steps()[0]["loss"] == pytest.approx(plain.steps()[0]["loss"])
    assert_has_the_runs_loss(oracle.load(own.out / "final", IdleExperts), own)


REMOTE_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class DoubledConfig(LlamaConfig):
    model_type = "doubled"

class Doubled(LlamaForCausalLM):
    config_class = DoubledConfig

    def forward(self, input_ids, **kwargs):
        output = super().forward(input_ids, **kwargs)
        output.logits = 2 * output.logits
        return output
"""


def test_remote_code_runs_only_if_trusted(tmp_path, model_of, capsys):
    folder = shutil.copytree(model_of("llama"), tmp_path / "model")
    (folder / "doubled.py").write_text(REMOTE_CODE)
    classes = {"AutoConfig": "doubled.DoubledConfig", "AutoModelForCausalLM": "doubled.Doubled"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "doubled", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    trial = Trial(tmp_path, folder, train__steps=1)
    assert "model.trust_remote_code=true" in trial.refusal(capsys)
    trial.train(model__trust_remote_code=True)
    result = AutoModelForCausalLM.from_pretrained(trial.out / "final", trust_remote_code=True)
    assert json.loads((trial.out / "final" / "config.json").read_text())["auto_map"] == classes
    assert (trial.out / "final" / "doubled.py").read_text() == REMOTE_CODE
    assert type(result).__name__ == "Doubled"
    assert_has_the_runs_loss(result, trial)


def test_export_in_shards_and_in_another_dtype(tmp_path, model_of, monkeypatch):
    monkeypatch.setattr("distrain.results.export.SHARD_BYTES", 10_000)
    trial = Trial(tmp_path, model_of("deepseek_v3")).train()
    assert len(list((trial.out / "final").glob("model-*.safetensors"))) > 1
    assert_has_the_runs_loss(oracle.load(trial.out / "final"), trial)
    half = exported(trial, "--dtype", "bf16")
    dtypes = {name: t.dtype for file in half.glob("*.safetensors") for name, t in load_file(file).items()}
    assert {name for name, dtype in dtypes.items() if dtype != torch.bfloat16} == {
        "model.layers.1.mlp.gate.e_score_correction_bias"
    }
    assert AutoModelForCausalLM.from_pretrained(half).dtype == torch.bfloat16
    assert main(["export", str(trial.out), str(half)]) == 2
