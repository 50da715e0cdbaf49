"""The model that trains is the one that the recipe names: its code, head, tokenizer and config."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from benchmarks.shapes import SHAPES
from distrain import ModelConfig
from distrain.cli import main
from distrain.errors import UserError
from distrain.models.spec import model_limits
from tests.support import oracle, published, tiny
from tests.support.published import edit_json, tensors_in
from tests.support.runs import Trial

slow = pytest.mark.slow
OWN_CODE = """
from transformers import LlamaForCausalLM as Stock, LlamaForSequenceClassification

class Scaled(Stock):
    def forward(self, input_ids, **kwargs):
        output = super().forward(input_ids, **kwargs)
        output.logits = getattr(self.config, "gain", 4) * output.logits
        return output

class Tripled(Stock):
    def forward(self, input_ids, labels=None, **kwargs):
        output = super().forward(input_ids, labels=labels, **kwargs)
        output.loss = None if labels is None else 3 * output.loss
        return output

class Classifier(LlamaForSequenceClassification):
    pass

class LlamaForCausalLM(Stock):
    pass
"""


@pytest.fixture
def base(tmp_path, model_of):
    folder = shutil.copytree(model_of("llama"), tmp_path / "base")
    (folder / "own.py").write_text(OWN_CODE)
    return folder


def one_step(tmp_path, model, rows=None, **keys):
    return Trial(tmp_path, model, rows, train__steps=1, **keys)


def assert_starts_as(trial, model):
    assert trial.steps()[0]["loss"] == pytest.approx(oracle.evaluate(model, trial.rows), rel=1e-5)


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def rows_shown(trial, capsys, **keys):
    capsys.readouterr()
    assert main(["data", *trial.words("--json", **keys)]) == 0
    return [json.loads(line)["input_ids"] for line in capsys.readouterr().out.splitlines()]


@slow
def test_trusted_code_runs_beside_a_built_in_class_of_another_name(tmp_path, base, capsys):
    edit_json(base / "config.json", auto_map={"AutoModelForCausalLM": "own.Scaled"})
    trial = one_step(tmp_path, base, optim__lr=0)
    assert "model.trust_remote_code=true" in trial.refusal(capsys)
    trial.train(model__trust_remote_code=True)
    for folder in (base, trial.out / "final"):
        assert_starts_as(trial, AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True))
    built_in = one_step(tmp_path / "built-in", base, model__model_class="transformers:LlamaForCausalLM").train()
    assert_starts_as(built_in, oracle.load(base))
    assert "auto_map" not in config_of(built_in.out / "final")


def test_the_built_in_class_stands_in_for_code_of_its_name(tmp_path, base, capsys):
    edit_json(base / "config.json", auto_map={"AutoModelForCausalLM": "own.LlamaForCausalLM"})
    one_step(tmp_path, base).train()
    assert "the native LlamaForCausalLM" in capsys.readouterr().out


@pytest.mark.parametrize("saved_from", [transformers.LlamaModel, transformers.LlamaForSequenceClassification])
def test_a_base_without_its_head_is_refused(tmp_path, base, capsys, saved_from):
    saved_from.from_pretrained(base).save_pretrained(tmp_path / "headless")
    assert "has no lm_head.weight" in one_step(tmp_path, tmp_path / "headless").refusal(capsys)
    assert main(["export", str(tmp_path / "headless"), str(tmp_path / "out")]) == 2


@pytest.mark.parametrize(
    "keys", [{}, {"model__lora": {"rank": 2}}, {"model__model_class": "base/own.py:Scaled"}], ids=str
)
def test_a_base_that_lacks_any_weight_is_refused(tmp_path, base, capsys, monkeypatch, keys):
    monkeypatch.chdir(tmp_path)
    lost = "model.layers.1.mlp.up_proj.weight"
    save_file({name: t for name, t in tensors_in(base).items() if name != lost}, base / "model.safetensors")
    assert lost in one_step(tmp_path, base, **keys).refusal(capsys)


def test_integer_weights_that_no_config_declares_are_refused(tmp_path, base, capsys):
    name = "model.layers.1.mlp.up_proj.weight"
    scaled = {name: torch.ones(48, 32, dtype=torch.int8), f"{name}_scale": torch.ones(48, 1)}
    save_file(tensors_in(base) | scaled, base / "model.safetensors")
    assert f"stores {name} as integers" in one_step(tmp_path, base).refusal(capsys)


def test_layers_that_an_override_adds_start_from_the_seed(tmp_path, base, capsys):
    one_step(tmp_path, base, model__config_overrides={"num_hidden_layers": 3}).train()
    assert "9 tensors that the base does not have start from the seed" in capsys.readouterr().out


@pytest.mark.parametrize("lora", [None, pytest.param({"rank": 2}, marks=slow)], ids=["full", "lora"])
def test_a_head_that_an_override_unties_starts_as_the_embedding(tmp_path, model_of, lora):
    trial = one_step(tmp_path, model_of("qwen3"), model__config_overrides={"tie_word_embeddings": False})
    assert_starts_as(trial.train(model__lora=lora), oracle.load(trial.model))
    assert main(["export", str(trial.out), str(tmp_path / "merged"), "--merge"]) == 0
    loss = oracle.evaluate(oracle.load(tmp_path / "merged"), trial.rows)
    assert loss == pytest.approx(trial.evaluations()[-1]["eval_loss"], rel=1e-5)


@slow
def test_an_encoder_is_refused_until_it_is_made_a_decoder(tmp_path, capsys):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.BertConfig(vocab_size=tiny.VOCABULARY, hidden_dropout_prob=0.0, **sizes)
    config.attention_probs_dropout_prob = 0.0
    transformers.BertForMaskedLM(config).save_pretrained(tmp_path / "bert")
    trial = one_step(tmp_path, tmp_path / "bert")
    said = trial.refusal(capsys)
    assert "not causal" in said and "model.config_overrides.is_decoder=true" in said
    trial.train(model__config_overrides={"is_decoder": True})
    assert_starts_as(trial, transformers.BertLMHeadModel.from_pretrained(trial.model, is_decoder=True))


def test_an_embedding_model_that_looks_both_ways_is_refused(tmp_path, model_of, capsys):
    trial = one_step(tmp_path, model_of("gemma3_text", use_bidirectional_attention=True))
    assert "use_bidirectional_attention=false" in trial.refusal(capsys)


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    ("kind", "overrides", "words"),
    [
        ("llama", {"num_layers": 1}, "num_layers is not a key of LlamaConfig.*num_hidden_layers"),
        ("llama", {"dropout": 0.5}, "dropout is not a key.*attention_dropout"),
        ("llama", {"rope_type": "linear", "factor": 4.0}, "rope_type is not a key.*inside rope_scaling"),
        ("llama", {"text_config": {"num_hidden_layers": 1}}, "text_config is not a key"),
        ("llama", {"sliding_window": 4}, "sliding_window is not a key"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is not a key"),
        ("llama", {"rope_scaling": {"factor": 4.0}}, "rope_scaling has factor"),
        ("llama", {"rope_scaling": YARN | {"beta_fst": 8}}, "rope_scaling has beta_fst"),
        ("llama", {"torch_dtype": "bfloat16"}, "torch_dtype is an argument of from_pretrained.*train.precision"),
        ("llama", {"load_in_4bit": True}, "load_in_4bit .*model.quantize"),
        ("llama", {"model_type": "mistral"}, "model_type does not change which class runs"),
        ("gpt2", {"rope_scaling": YARN}, "rope_scaling is not a key"),
        ("gpt2", {"num_key_value_heads": 1}, "num_key_value_heads is not a key"),  # its config.json has it, unread
        ("qwen3", {"sliding_window": 4}, "sliding_window changes nothing"),  # without use_sliding_window
        ("deepseek_v3", {"num_nextn_predict_layers": 2}, "num_nextn_predict_layers asks for multi-token prediction"),
    ],
    ids=str,
)
def test_an_override_that_changes_nothing_is_refused(model_of, kind, overrides, words):
    with pytest.raises(UserError, match=f"model.config_overrides.{words}"):
        model_limits(ModelConfig(path=str(model_of(kind)), config_overrides=overrides))


@pytest.mark.parametrize(
    ("kind", "overrides"),
    [
        ("llama", {"max_position_embeddings": 256, "rope_scaling": None, "use_cache": False, "head_dim": 8}),
        ("llama", {"rope_scaling": YARN | {"beta_fast": 16}, "rope_theta": 1e6, "attention_dropout": 0.1}),
        ("qwen2", {"head_dim": 8, "sliding_window": 3}),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 4}),
        ("gpt2", {"hidden_size": 32, "n_layer": 1, "max_position_embeddings": 128}),
        ("phi", {"partial_rotary_factor": 0.25}),
        ("gemma3_text", {"rope_parameters": {"full_attention": YARN}}),
        ("gemma4_text", {"rope_scaling": {"rope_theta": 2e6}, "head_dim": 8, "sliding_window": 3}),
        ("deepseek_v3", {"rope_scaling": YARN | {"mscale_all_dim": 1.0}, "num_nextn_predict_layers": 0}),
    ],
    ids=str,
)
def test_ordinary_overrides_are_taken(model_of, kind, overrides):
    assert model_limits(ModelConfig(path=str(model_of(kind)), config_overrides=overrides)).vocab_size


@pytest.mark.parametrize("kind", published.WRAPPERS)
def test_overrides_of_a_multimodal_model(tmp_path, kind):
    transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(published.WRAPPERS[kind]))).save_pretrained(
        tmp_path
    )

    def limits(**overrides):
        return model_limits(ModelConfig(path=str(tmp_path), config_overrides=overrides))

    assert limits(max_position_embeddings=99, rope_theta=1e6).max_positions == 99
    assert limits(text_config={"max_position_embeddings": 98}).max_positions == 98
    for wrong in ({"num_layers": 1}, {"text_config": {"num_layers": 1}}, {"vision_config": {"deep": 1}}):
        with pytest.raises(UserError, match="is not a key"):
            limits(**wrong)


def test_typed_configs_are_checked_too(base):
    for keys in SHAPES.values():
        assert model_limits(ModelConfig(config=keys, tokenizer="unread")).vocab_size
    with pytest.raises(UserError, match=r"model\.config\.num_layers"):
        model_limits(ModelConfig(config={"model_type": "llama", "num_layers": 1}, tokenizer="unread"))
    own = {"path": str(base), "model_class": f"{base}/own.py:Scaled"}
    assert model_limits(ModelConfig(**own, config_overrides={"gain": 2})).vocab_size
    with pytest.raises(UserError, match="gian"):
        model_limits(ModelConfig(**own, config_overrides={"gian": 2}))


@pytest.mark.parametrize(
    "overrides", [{"token": "SESAME"}, {"text_config": {"use_auth_token": "SESAME"}}, {"key": "SESAME"}]
)
def test_a_credential_among_the_overrides_is_written_nowhere(tmp_path, base, capsys, overrides):
    trial = one_step(tmp_path, base, model__config_overrides=overrides)
    said = trial.refusal(capsys)
    assert "SESAME" not in said and ("HF_TOKEN" in said) == ("key" not in overrides)
    assert not [path for path in trial.out.rglob("*") if path.is_file() and b"SESAME" in path.read_bytes()]


def test_a_new_model_declares_no_layers_for_multi_token_prediction(tmp_path, capsys):
    keys = tiny.config_keys("deepseek_v3", vocab_size=320)
    trial = one_step(tmp_path, None, model__tokenizer=tiny.save_tokenizer(tmp_path / "tokenizer"))
    as_an_object = transformers.AutoConfig.for_model(**keys, num_nextn_predict_layers=2).to_dict()
    for asked in (keys | {"num_mtp_layers": 2}, as_an_object):
        assert "multi-token prediction" in trial.refusal(capsys, model__config=asked)
    saved = transformers.AutoConfig.from_pretrained(trial.train(model__config=keys).out / "final")
    assert not getattr(saved, "num_mtp_layers", 0) and not getattr(saved, "num_nextn_predict_layers", 0)


def test_a_loss_of_the_models_own_is_trained_or_set_aside_only_by_choice(tmp_path, base, capsys):
    keys = {"model__model_class": f"{base}/own.py:Tripled", "optim__max_grad_norm": None}
    assert "moe.balance=model" in one_step(tmp_path, base, **keys).refusal(capsys)
    own, plain = (one_step(tmp_path / how, base, moe__balance=how, **keys).train() for how in ("model", "none"))
    assert own.steps()[0]["grad_norm"] == pytest.approx(3 * plain.steps()[0]["grad_norm"], rel=1e-4)


@pytest.mark.parametrize(
    "name", ["transformers:LlamaForSequenceClassification", "transformers:LlamaModel", "base/own.py:Classifier"]
)
def test_a_class_without_a_language_models_head_is_refused(tmp_path, base, capsys, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    assert "model.model_class" in one_step(tmp_path, base, model__model_class=name).refusal(capsys)


CODE = "def f():\n\n    return 12345  # cafe\u0301\n"


def save_gpt2_like_tokenizer(folder):
    """It merges digits, which Qwen2's rule keeps apart."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    options = {"special_tokens": ["</s>"], "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    backend.train_from_iterator([CODE] * 4, trainers.BpeTrainer(vocab_size=280, show_progress=False, **options))
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(folder)
    return folder


@pytest.mark.parametrize("start", ["new", "base", "base with another's"])
def test_a_tokenizer_that_would_be_served_with_other_ids_is_refused(tmp_path, capsys, start):
    model = tiny.save_model(tmp_path / "base", "qwen2", vocab_size=320)
    tokenizer = save_gpt2_like_tokenizer(model if start == "base" else tmp_path / "tokenizer")
    keys = {"model__config": model} if start == "new" else {}
    keys |= {} if start == "base" else {"model__tokenizer": tokenizer}
    said = one_step(tmp_path, model, [{"text": CODE}], **keys).refusal(capsys)
    assert "Qwen2Tokenizer" in said and str(tokenizer) in said


@slow
@pytest.mark.parametrize(("kind", "source"), [("qwen2", "trained"), ("qwen2", "bytes"), ("qwen3", "gpt2")])
def test_a_result_is_served_with_the_ids_that_it_was_trained_on(tmp_path, capsys, kind, source):
    save = {"bytes": tiny.save_tokenizer, "gpt2": save_gpt2_like_tokenizer}.get(source)
    keys = {"model__tokenizer": save(tmp_path / "tokenizer") if save else {"vocab_size": 270}}
    trial = one_step(tmp_path, None, [{"text": CODE}], model__config=tiny.config_keys(kind, vocab_size=320), **keys)
    final, (ids,) = trial.train().out / "final", rows_shown(trial, capsys)
    assert ids[:-1] == AutoTokenizer.from_pretrained(final).encode(CODE)
    assert ids[:-1] == Tokenizer.from_file(str(final / "tokenizer.json")).encode(CODE).ids


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
def test_the_processors_template_serves_where_the_tokenizer_has_none(tmp_path, capsys, file):
    base = tiny.save_text_model(tmp_path / "base")
    template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
    template += "{% if add_generation_prompt %}[assistant]{% endif %}"
    (base / file).write_text(json.dumps({"chat_template": template}))
    trial = one_step(tmp_path, base, [{"instruction": "Q?", "output": "A."}])
    (ids,) = rows_shown(trial, capsys)
    assert AutoTokenizer.from_pretrained(base).decode(ids) == "[user]Q?</s>[assistant]A.</s>"
    assert AutoTokenizer.from_pretrained(trial.train().out / "final").chat_template == template


@slow
@pytest.mark.parametrize("added_by", ["recipe", "files"])
def test_a_teacher_may_lack_a_token_that_no_row_holds(tmp_path, capsys, added_by):
    teacher = tiny.save_text_model(tmp_path / "teacher", initializer_range=0.3)
    student = tiny.save_text_model(tmp_path / "student", vocab_size=259 + (added_by == "files"))
    keys = {"objective__name": "distill", "objective__teacher": teacher}
    if added_by == "files":
        AutoTokenizer.from_pretrained(student, pad_token="<new>").save_pretrained(student)
    else:
        keys["model__special_tokens"] = {"pad": "<new>"}
    holding = [{"input_ids": [5, 259, 6]}]
    assert "such as '<new>'" in one_step(tmp_path / "held", student, holding, **keys).refusal(capsys)
    ids = list(range(5, 25))
    (line,) = one_step(tmp_path, student, [{"input_ids": ids}], **keys).train().steps()
    theirs, ours = (oracle.load(f)(torch.tensor([ids])).logits[0, :-1, :259].log_softmax(1) for f in (teacher, student))
    assert line["kl"] == pytest.approx((theirs.exp() * (theirs - ours)).sum(1).mean().item(), rel=1e-4)
