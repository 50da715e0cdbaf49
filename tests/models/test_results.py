"""What a result holds besides its weights: the config, the companion files, the tokenizer and the model card."""

import json
import re
import shutil
import subprocess
import sys

import peft
import pytest
import yaml
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from distrain.cli import main
from tests.support import oracle, published, tiny
from tests.support.published import edit_json
from tests.support.runs import Trial

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
CHATS = [{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]}]
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "tokenizer.model")


def read(folder, name="config.json"):
    return json.loads((folder / name).read_text())


def merged(trial):
    assert main(["export", str(trial.out), str(trial.folder / "merged"), "--merge"]) == 0
    return trial.folder / "merged"


@pytest.fixture
def old_base(tmp_path):
    """As transformers 4 saves a model."""
    base = tiny.save_text_model(tmp_path / "base", "qwen3_moe")
    removed = ("rope_parameters", "num_local_experts", "dtype")
    edit_json(base / "config.json", removed, rope_theta=5e5, rope_scaling=None, num_experts=4, torch_dtype="bfloat16")
    roles = {"bos_token": "<s>", "eos_token": "</s>"}
    config = roles | {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": "{{ messages[0].content }}"}
    (base / "tokenizer_config.json").write_text(json.dumps(config | {"added_tokens_decoder": {}}))
    (base / "special_tokens_map.json").write_text(json.dumps(roles))
    (base / "tokenizer.model").write_bytes(b"stands in for a SentencePiece model")
    return base


@pytest.mark.parametrize("lora", [None, {"rank": 2}], ids=["full", "lora"])
def test_the_bases_keys_and_files_are_carried(tmp_path, old_base, lora, capsys):
    carried = [*TOKENIZER_FILES, "LICENSE", "preprocessor_config.json"]
    outdated = ["consolidated.safetensors", "params.json", "trainer_state.json", "onnx/model.onnx"]
    (old_base / "onnx").mkdir()
    for name in [*carried[4:], *outdated]:
        (old_base / name).write_text("{}")
    trial = Trial(tmp_path, old_base, [{"text": "abc"}], train__steps=1, model__lora=lora).train()
    assert "consolidated.safetensors, onnx/, params.json, trainer_state.json" in capsys.readouterr().out
    result = merged(trial)
    assert read(result) == read(old_base) | {"torch_dtype": "float32"}
    for folder in (result, trial.out / "final"):
        assert all((folder / name).read_bytes() == (old_base / name).read_bytes() for name in carried)
        assert not any((folder / name).exists() for name in outdated)


def test_a_changed_tokenizer_keeps_the_form_that_it_had(tmp_path, old_base):
    keys = {
        "data__chat_template": "chatml",
        "model__special_tokens": {"eos": "<|im_end|>"},
        "model__new_tokens": ["<x>"],
    }
    result = merged(Trial(tmp_path, old_base, CHATS, train__steps=1, model__lora={"rank": 2}, **keys).train())
    tokenizer, config = AutoTokenizer.from_pretrained(result), read(result, "tokenizer_config.json")
    assert (tokenizer.eos_token, tokenizer.encode("<|im_end|><|im_start|><x>")) == ("<|im_end|>", [259, 260, 261])
    assert (read(result)["eos_token_id"], read(result)["vocab_size"]) == (259, 262)
    assert read(result, "special_tokens_map.json")["eos_token"] == "<|im_end|>"
    assert (
        config["chat_template"] == tokenizer.chat_template != read(old_base, "tokenizer_config.json")["chat_template"]
    )
    assert config["added_tokens_decoder"]["261"]["content"] == "<x>"
    assert (result / "tokenizer.model").is_file()
    # transformers 4 has no such class, and takes extra_special_tokens for a dict.
    assert config["tokenizer_class"] != "TokenizersBackend" and "extra_special_tokens" not in config


def test_a_new_model_is_saved_in_spellings_that_transformers_4_reads(tmp_path):
    keys = {"model__config": tiny.config_keys("qwen3_moe", rope_theta=5e5), "model__tokenizer": {"vocab_size": 260}}
    del keys["model__config"]["vocab_size"]
    final = Trial(tmp_path, "unused", [{"text": "one two three " * 9}], train__steps=1, **keys).train().out / "final"
    assert (read(final)["rope_theta"], read(final)["num_experts"]) == (5e5, 4)
    assert read(final, "tokenizer_config.json")["tokenizer_class"] == "PreTrainedTokenizerFast"


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"rope_scaling": YARN}, YARN | {"rope_theta": 5e5}),
        ({"rope_parameters": YARN}, YARN | {"rope_theta": 5e5}),
        ({"rope_theta": 1e6}, {"rope_type": "default", "rope_theta": 1e6}),
        ({"rope_parameters": {"rope_theta": 1e6}}, {"rope_type": "default", "rope_theta": 1e6}),
    ],
    ids=str,
)
@pytest.mark.parametrize("version", [4, 5])
def test_an_override_changes_only_what_it_names(tmp_path, old_base, version, overrides, expected):
    if version == 5:
        AutoConfig.from_pretrained(old_base).save_pretrained(old_base)
    trial = Trial(tmp_path, old_base, train__steps=1, model__config_overrides=overrides).train(optim__lr=0)
    final = trial.out / "final"
    assert read(final).keys() == read(old_base).keys()
    assert AutoConfig.from_pretrained(final).rope_parameters == expected
    assert trial.steps()[0]["loss"] == pytest.approx(oracle.evaluate(oracle.load(final), trial.rows), rel=1e-5)


def test_an_override_reaches_the_text_model_of_a_wrapper(tmp_path):
    base, overrides = published.save_wrapper(tmp_path / "base", "gemma3"), {"rope_scaling": YARN, "sliding_window": 3}
    trial = Trial(tmp_path, base, train__steps=1, model__config_overrides=overrides).train()
    expected = read(base)
    expected["text_config"]["rope_parameters"]["full_attention"] |= YARN
    expected["text_config"]["sliding_window"] = 3
    assert read(trial.out / "final") == expected


@pytest.mark.parametrize("keys", [{"temperature": 0.7, "min_p": 0.05}, {"length_penalty": 2.0, "early_stopping": True}])
def test_generation_settings_are_carried_as_they_are(tmp_path, model_of, keys):
    base = shutil.copytree(model_of("llama"), tmp_path / "base")
    edit_json(base / "generation_config.json", _from_model_config=False, **keys)
    final = Trial(tmp_path, base, train__steps=1).train().out / "final"
    assert GenerationConfig.from_pretrained(final).to_dict().items() >= keys.items()


def test_a_damaged_companion_is_refused_before_step_1(tmp_path, model_of, capsys):
    base = shutil.copytree(model_of("llama"), tmp_path / "base")
    (base / "generation_config.json").write_text("{")
    trial = Trial(tmp_path, base)
    assert "generation_config.json" in trial.refusal(capsys)
    assert not trial.steps()


@pytest.mark.parametrize("train_tokens", ["auto", False])
def test_trained_token_rows_are_said_with_their_opt_out(tmp_path, train_tokens, capsys):
    base = tiny.save_text_model(tmp_path / "base", eos_token_id=0)  # so the tokenizer's stop token is not the model's
    rows, lora = [{"prompt": "a", "completion": "b"}], {"rank": 2, "train_tokens": train_tokens}
    trial = Trial(tmp_path, base, rows, train__steps=1, model__lora=lora).train()
    final, said = trial.out / "final", capsys.readouterr().out
    assert all(".lora_" in name for name in trial.weights()) == (not train_tokens)
    assert bool(read(final, "adapter_config.json")["trainable_token_indices"]) == bool(train_tokens)
    assert "model.lora.train_tokens=false" in said and ("vLLM" in said) == bool(train_tokens)
    assert ("train_tokens=false" in (final / "README.md").read_text()) == bool(train_tokens)


def test_a_plain_adapter_cannot_hold_new_tokens(tmp_path, capsys):
    trial = Trial(tmp_path, tiny.save_text_model(tmp_path / "base"), model__new_tokens=["<x>"])
    assert "model.lora.train_tokens" in trial.refusal(capsys, model__lora={"train_tokens": False})


@pytest.mark.parametrize("lora", [None, {"rank": 2}], ids=["full", "lora"])
@pytest.mark.slow
def test_the_model_card_names_no_path_and_its_code_runs(tmp_path, lora, monkeypatch):
    base = tiny.save_tokenizer(published.save_wrapper(tmp_path / "my-base", "qwen3_5"))  # the vocabulary grows
    (base / "README.md").write_text("---\nlicense: apache-2.0\n---\nThe base's own card")
    keys = {"model__lora": lora, "slurm__setup": ["export HF_TOKEN=hf_secret"]}
    trial = Trial(tmp_path, base, **keys).train()
    loss = trial.evaluations()[-1]["eval_loss"]
    for folder in (trial.out / "final", merged(trial)):
        card = (folder / "README.md").read_text()
        assert all(text in card for text in ("my-base", "rows.jsonl", "optim.lr", f"{loss:.5g}"))
        assert not any(text in card for text in (str(tmp_path), "hf_secret", "own card"))
        assert yaml.safe_load(card.split("---")[1])["license"] == "apache-2.0"
        monkeypatch.chdir(folder)
        exec(re.search("```python(.*)```", card, re.DOTALL)[1], made := {})
        assert isinstance(made["model"], peft.PeftModel) == (folder / "adapter_config.json").exists()
        assert oracle.evaluate(made["model"], trial.rows) == pytest.approx(loss, abs=1e-4)


@pytest.mark.slow
def test_a_merge_does_not_mention_bitsandbytes(tmp_path, model_of):
    trial = Trial(tmp_path, model_of("llama"), train__steps=1, model__lora={"rank": 2}).train()
    command = [sys.executable, "-m", "distrain", "export", trial.out, tmp_path / "merged", "--merge"]
    said = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stderr
    assert said.startswith("Wrote") and said.count("\n") == 1


def test_a_tokenizer_that_only_the_config_names_loads_from_an_adapter(tmp_path):
    base = tiny.save_text_model(tmp_path / "base", "gpt2")
    (base / "tokenizer_config.json").write_text('{"model_max_length": 1024}')  # as GPT-2 is published
    final = Trial(tmp_path, base, [{"text": "a b"}], train__steps=1, model__lora={"rank": 2}).train().out / "final"
    before, after = map(AutoTokenizer.from_pretrained, (base, final))
    assert (type(after), after.eos_token, after.encode("a b")) == (type(before), before.eos_token, before.encode("a b"))


@pytest.mark.parametrize("kind", ["qwen3_5", pytest.param("gemma4", marks=pytest.mark.slow)])
def test_generate_on_a_wrapper_equals_stock(tmp_path, kind, capsys):
    base = tiny.save_tokenizer(published.save_wrapper(tmp_path / "base", kind))
    trial = Trial(tmp_path, base, [{"text": "abcabc"}], train__steps=5).train()
    final = trial.out / "final"
    tokenizer, model = AutoTokenizer.from_pretrained(final), oracle.load(final, published.stock_class(final))
    new = model.generate(**tokenizer("ab", return_tensors="pt"), max_new_tokens=3, do_sample=False)[0, 2:]
    capsys.readouterr()
    assert main(["generate", str(trial.out), "ab", "--max-new-tokens", "3"]) == 0
    assert capsys.readouterr().out == tokenizer.decode(new, skip_special_tokens=True) + "\n"
