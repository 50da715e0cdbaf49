"""Multi-token prediction: `objective.mtp_weight`."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from distrain.cli import main
from tests.support import mtp_oracle, oracle, tiny
from tests.support.runs import EPS, RATE, Trial

slow = pytest.mark.slow
WEIGHT = 0.3
MTP = {"objective__mtp_weight": WEIGHT, "moe__balance": "none"}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return {kind: mtp_oracle.save_base(tmp_path_factory.mktemp(kind), kind) for kind in ("deepseek_v3", "qwen3_next")}


def compare(trial, start, steps=3, **options):
    model, row_loss = mtp_oracle.load(start), mtp_oracle.row_loss(WEIGHT)
    figures = oracle.train(model, trial.batches(steps=steps), [RATE] * steps, eps=EPS, row_loss=row_loss, **options)
    mtp_oracle.assert_like_oracle(trial, model, figures)


def assert_drafts_with_them(folder):
    """As the model card loads it. Greedy speculative decoding gives the model's own tokens."""
    code = re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1]
    exec(code.replace('"."', repr(str(folder))), names := {})
    options = {"inputs": torch.tensor([[5, 6, 7]]), "max_new_tokens": 4, "do_sample": False}
    assert torch.equal(names["model"].generate(**options, use_mtp=True), names["model"].generate(**options))


@pytest.mark.parametrize("kind", ["deepseek_v3", pytest.param("qwen3_next", marks=slow)])
def test_a_bases_layers_train_and_keep_their_names(tmp_path, bases, kind, capsys):
    trial = Trial(tmp_path, bases[kind], **MTP).train(layout__micro_tokens=70)
    assert ("generate(use_mtp=True) first needs" in capsys.readouterr().out) == (kind == "deepseek_v3")
    compare(trial, bases[kind])
    weights, first, start = trial.weights(), trial.steps()[0], mtp_oracle.load(bases[kind])
    assert weights.keys() == load_file(bases[kind] / "model.safetensors").keys()
    assert torch.equal(weights.get("model.layers.2.shared_head.head.weight", head := weights["lm_head.weight"]), head)
    with torch.no_grad():
        expected = torch.tensor([mtp_oracle.row_losses(start, row, trial.rows) for row in trial.rows]).sum(0).tolist()
    assert [first["cross_entropy"], first["mtp_loss"]] == pytest.approx(expected, rel=1e-5)
    assert_drafts_with_them(trial.out / "final")


@slow
def test_from_scratch_across_resumes_on_every_engine(tmp_path, model_of):
    keys = MTP | {"model__config": model_of("deepseek_v3"), "moe__balance": "bias", "moe__bias_rate": 0.05}
    start = Trial(tmp_path / "start", None, **keys).train(train__steps=1, optim__lr=0, moe__balance="none")
    trial = Trial(tmp_path, None, **keys, train__steps=5, layout__micro_tokens=40).train(train__stop_at_step=1)
    trial.train(2, train__stop_at_step=2, layout__expert_parallel=2, layout__recompute=True)
    trial.train(2, train__stop_at_step=3, layout__engine="zero3", train__eval_every=1)
    trial.train(2, train__stop_at_step=4, layout__engine="zero2")
    trial.train(2, layout__engine="ddp", layout__context_parallel=2)
    compare(trial, start.out / "final", steps=5, bias_rate=0.05)
    assert torch.equal(*(trial.weights()[f"model.{at}embed_tokens.weight"] for at in ("", "layers.2.")))


@slow
def test_two_new_depths_with_weights_on_the_padded_path_and_the_stock_head(tmp_path, model_of):
    rows = tiny.make_rows((9, 3, 24, 5))
    rows[0]["loss_weight"], rows[2]["loss_weight"] = -0.5, [place / 10 for place in range(24)]
    keys = MTP | {"model__config_overrides": {"num_mtp_layers": 2}, "moe__balance": "loss", "moe__balance_weight": 0.5}
    start = Trial(tmp_path / "start", model_of("qwen3_moe"), rows, **keys).train(train__steps=1, optim__lr=0)
    trial = Trial(tmp_path, model_of("qwen3_moe"), rows, **keys).train(train__stop_at_step=1)
    trial.train(layout__kernels={"batches": False, "head": False})
    compare(trial, start.out / "final", balance=0.5)
    assert_drafts_with_them(trial.out / "final")


@slow
def test_no_token_is_predicted_across_documents(tmp_path):
    texts, model = ["Short.", "A somewhat longer one.", "x", "And the last."], tiny.save_text_model(tmp_path / "model")
    keys = MTP | {"model__config_overrides": {"num_mtp_layers": 1}, "optim__lr": 0, "data__max_length": 128}
    trial = Trial(tmp_path, model, [{"text": text} for text in texts], **keys)
    (line,) = trial.train(train__global_batch_size=1, train__steps=1).steps()
    tokenizer, stock = AutoTokenizer.from_pretrained(model), mtp_oracle.load(trial.out / "final")
    documents = [[*tokenizer.encode(text), tokenizer.eos_token_id] for text in texts]
    rows = [{"input_ids": ids, "labels": ids} for ids in documents]
    assert line["mtp_loss"] == pytest.approx(sum(mtp_oracle.row_losses(stock, row, rows)[1].item() for row in rows))


@slow
def test_qlora_adapts_them_and_the_result_is_merged(tmp_path, bases, capsys):
    keys = MTP | {"model__lora": {"rank": 4, "experts": True}, "model__quantize": "nf4"}
    trial = Trial(tmp_path, bases["deepseek_v3"], **keys).train(train__stop_at_step=2)
    assert "final/ will be a merged model" in capsys.readouterr().out
    assert main(["export", str(trial.out), str(tmp_path / "second")]) == 0
    lines, stock = trial.train(2, layout__expert_parallel=2).steps(), mtp_oracle.load(tmp_path / "second")
    expected = sum(mtp_oracle.row_losses(stock, row, trial.rows)[1].item() for row in trial.rows)
    assert lines[2]["mtp_loss"] == pytest.approx(expected, rel=1e-4)
    assert trial.saved_state()["weights/base_model.model.mtp.0.eh_proj.lora_B.weight"].any()


@slow
def test_a_branch_may_stop_training_them_but_not_begin(tmp_path, model_of, capsys):
    keys = {"model__config": model_of("llama"), "model__config_overrides": {"num_mtp_layers": 1}, "train__steps": 1}
    first = Trial(tmp_path / "first", None, **keys, objective__mtp_weight=WEIGHT).train()
    branch = Trial(tmp_path / "branch", None, **keys | {"checkpoint__resume_from": first.out, "train__steps": 2})
    assert main(["plan", *branch.words()]) == 0
    branch.train()
    kept = [name for name, tensor in first.weights().items() if torch.equal(tensor, branch.weights()[name])]
    in_layer = [name for name in first.weights() if re.match(r"model.layers.2.(?!embed_tokens|shared_head.head)", name)]
    assert kept == in_layer and "mtp_loss" not in branch.steps()[-1]
    again = Trial(tmp_path / "again", None, **keys, objective__mtp_weight=WEIGHT)
    assert "name it as model.path" in again.refusal(capsys, checkpoint__resume_from=branch.out, train__steps=3)


@pytest.mark.parametrize(
    ("kind", "keys", "said"),
    [
        ("llama", {}, "has no multi-token prediction layers"),
        ("deepseek_v3", {}, "lack multi-token prediction layers"),
        ("llama", {"model__config_overrides": {"num_mtp_layers": 1}, "model__lora": {}}, "train without model.lora"),
        ("gpt2", {"model__config_overrides": {"num_mtp_layers": 1}}, "GPT2LMHeadModel cannot have those"),
        ("llama", {"objective__name": "simpo"}, "mtp_weight needs an objective that learns from examples"),
    ],
    ids=["none declared", "none stored", "new ones under LoRA", "another form", "pairs"],
)
def test_what_has_no_layers_to_train_is_refused(tmp_path, model_of, capsys, kind, keys, said):
    assert said in Trial(tmp_path, model_of(kind), **MTP).refusal(capsys, **keys)


def test_a_layer_that_lacks_a_tensor_is_refused(tmp_path, bases, capsys):
    tensors = load_file(bases["qwen3_next"] / "model.safetensors")
    save_file({name: each for name, each in tensors.items() if "mtp.fc" not in name}, tmp_path / "model.safetensors")
    config = json.loads((bases["qwen3_next"] / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "lacks mtp.0.eh_proj.weight" in Trial(tmp_path / "trial", tmp_path, **MTP).refusal(capsys)
