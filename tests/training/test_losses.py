"""Preference tuning, distillation and the user's own loss, against plain PyTorch and TRL."""

import json
import math
import shutil

import peft
import pytest
import torch
from torch.nn import functional as F
from transformers import AutoTokenizer

from distrain.cli import main
from distrain.kernels import linear_cross_entropy
from tests.support import oracle, tiny
from tests.support.ranks import Ranks
from tests.support.runs import EPS, RATE, Trial

slow = pytest.mark.slow
PAIRS = [
    {"prompt": "Two and two?", "chosen": "Four.", "rejected": "It is hard to say, really."},
    {"prompt": "Hi", "chosen": "Hello, how can I help you today?", "rejected": "No"},
    {"prompt": "Name the largest of the planets:", "chosen": "Jupiter", "rejected": "Mars"},
    {"prompt": "A", "chosen": "b", "rejected": "c"},
    {"prompt": "Count:", "chosen": "1, 2, 3, 4", "rejected": "1, 2, 4"},
]
FUNCTIONS = """
def focal(tokens):
    return -(1 - tokens.logprobs.exp()) ** 2 * tokens.logprobs * (1 + tokens.targets % 2)

def smoothed(tokens):
    losses = -tokens.logprobs - 0.1 * tokens.logits.log_softmax(1).mean(1)
    return losses / tokens.row.bincount()[tokens.row], {"hits": tokens.logits.argmax(1) == tokens.targets}

def mean(tokens):
    return -tokens.logprobs.mean()

def detached(tokens):
    return tokens.logprobs.detach()

def broken(tokens):
    return tokens.labels
"""


@pytest.fixture(scope="module")
def text_model_of(tmp_path_factory):
    folders = {}

    def of(kind, **changes):
        key = repr((kind, changes))
        return folders.get(key) or folders.setdefault(
            key, tiny.save_text_model(tmp_path_factory.mktemp(kind), kind, **changes)
        )

    return of


def tokenized(model, pairs=PAIRS):
    encode = AutoTokenizer.from_pretrained(model).encode
    rows = []
    for pair in pairs:
        prompt, answers = encode(pair["prompt"]), [[*encode(pair[side]), 2] for side in ("chosen", "rejected")]
        documents = [{"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer} for answer in answers]
        rows.append({"documents": documents, "input_ids": documents[0]["input_ids"] + documents[1]["input_ids"]})
    return rows


def pair_loss(objective, reference):
    name = objective["name"]
    beta = objective.get("beta", 2.0 if name == "simpo" else 0.1)

    def row_loss(model, row, rows):
        c, r = (-oracle.summed_loss(model.eval(), each) for each in row["documents"])
        nc, nr = (oracle.targets_in([each]) for each in row["documents"])
        with torch.no_grad():
            rc, rr = (-oracle.summed_loss(reference, each) for each in row["documents"])
        ratio = (c - rc) / nc - (r - rr) / nr
        losses = {
            "dpo": -F.logsigmoid(beta * (ratio if objective.get("length_normalized") else (c - rc) - (r - rr))),
            "ipo": (ratio - 1 / (2 * beta)) ** 2,
            "simpo": -F.logsigmoid(beta * (c / nc - r / nr) - objective.get("gamma", 0.5)),
            "orpo": -c / nc - beta * F.logsigmoid((c / nc).exp().logit() - (r / nr).exp().logit()),
        }
        return (losses[name] - objective.get("sft_weight", 0) * c / nc) / len(rows)

    return row_loss


def train_in_small_chunks(words):
    linear_cross_entropy.CHUNK_LOGITS.update(cpu=4000, cuda=4000)
    return main(words)


def train_and_resume(trial, first, then):
    """One step on the first layout, as (ranks, engine, micro_tokens[, context_parallel]), and the rest on the other."""
    for (ranks, engine, micro_tokens, *context), stop in ((first, 1), (then, None)):
        keys = {"layout__micro_tokens": micro_tokens, "train__stop_at_step": stop}
        keys["layout__context_parallel"] = context[0] if context else None
        if ranks == 1:
            trial.train(**keys)
        else:
            Ranks(ranks, train_in_small_chunks, trial.words(layout__engine=engine, **keys)).results()


def assert_like_plain_pytorch(trial, rows, row_loss, model=None):
    model = model or oracle.load(trial.model)
    figures = oracle.train(model, [rows] * 3, [RATE] * 3, eps=EPS, balance=0.01, row_loss=row_loss)
    for line, expected in zip(trial.steps(), figures, strict=True):
        assert {key: line[key] for key in expected} == pytest.approx(expected, rel=2e-4)
    with torch.no_grad():
        expected = sum(row_loss(model.eval(), row, rows) for row in rows).item()
    assert trial.evaluations()[-1]["eval_loss"] == pytest.approx(expected, rel=1e-3)
    if not isinstance(model, peft.PeftModel):
        torch.testing.assert_close(oracle.load(trial.out / "final").state_dict(), model.state_dict(), atol=2e-4, rtol=0)


ALONE = (1, "ddp", 4096)


def on_ranks(*case):
    return pytest.param(*case, marks=slow)


@pytest.mark.parametrize(
    ("objective", "kind", "first", "then"),
    [
        ({"name": "dpo"}, "llama", (1, "ddp", 1), ALONE),
        ({"name": "simpo", "gamma": 0.2}, "gpt2", ALONE, (1, "ddp", 70)),
        on_ranks({"name": "dpo", "length_normalized": True, "beta": 2}, "qwen3_moe", (3, "fsdp", 60), (2, "zero1", 1)),
        on_ranks({"name": "dpo", "sft_weight": 0.5}, "qwen3", (2, "zero3", 60), ALONE),
        on_ranks({"name": "dpo"}, "qwen3_moe", (2, "fsdp", 30, 2), ALONE),
        on_ranks({"name": "ipo", "beta": 0.5}, "qwen3_moe", (2, "zero2", 1), ALONE),
        on_ranks({"name": "orpo"}, "gemma2", (3, "ddp", 1), ALONE),
    ],
)
def test_preference_losses(tmp_path, text_model_of, objective, kind, first, then):
    trial = Trial(tmp_path, text_model_of(kind), PAIRS, objective=objective)
    train_and_resume(trial, first, then)
    assert_like_plain_pytorch(trial, tokenized(trial.model), pair_loss(objective, oracle.load(trial.model)))
    last = trial.evaluations()[-1]
    assert last["eval_reward_margin"] == pytest.approx(last["eval_reward_chosen"] - last["eval_reward_rejected"])
    assert last["eval_reward_accuracy"] >= 0.8


def test_dpo_from_an_sft_adapter_starts_at_ln_2_and_keeps_that_reference(tmp_path, text_model_of, capsys):
    base = text_model_of("llama")
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False, lora_dropout=0.5)
    peft.get_peft_model(oracle.load(base), config).save_pretrained(adapter := tmp_path / "sft")
    trial = Trial(tmp_path, None, PAIRS, model__adapter=adapter, objective__name="dpo").train(train__stop_at_step=1)
    assert "far too high a learning rate" in capsys.readouterr().out
    assert (trial.steps()[0]["loss"], trial.steps()[0]["reward_accuracy"]) == (pytest.approx(math.log(2), abs=1e-6), 0)
    away = adapter.rename(tmp_path / "away")
    trial.train(train__stop_at_step=2)
    assert "computing the reference" not in capsys.readouterr().out
    (trial.out / "reference.safetensors").unlink()  # it is computed again, and not from the trained weights
    assert "there is no folder" in trial.refusal(capsys)
    away.rename(adapter)
    model, reference = (
        peft.PeftModel.from_pretrained(oracle.load(base), adapter, is_trainable=t) for t in (True, False)
    )
    assert_like_plain_pytorch(trial.train(), tokenized(base), pair_loss({"name": "dpo"}, reference), model)
    capsys.readouterr()
    assert main(["eval", str(trial.out), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == pytest.approx(
        {k: v for k, v in trial.evaluations()[-1].items() if k != "step"}, rel=1e-4
    )


@pytest.mark.parametrize(("precision", "ranks"), [("fp32", 1), on_ranks("bf16", 2)])
def test_qlora_starts_at_ln_2(tmp_path, text_model_of, precision, ranks):
    keys = {"model__lora__rank": 2, "model__quantize": "nf4", "train__precision": precision}
    keys |= {"layout__engine": "fsdp"} if ranks > 1 else {}
    trial = Trial(tmp_path, text_model_of("llama"), PAIRS, objective__name="dpo", **keys).train(ranks)
    assert trial.steps()[0]["loss"] == pytest.approx(math.log(2), abs=2e-3) and trial.steps()[-1]["loss"] < 0.6


def test_a_named_reference_and_a_changed_one(tmp_path, text_model_of, capsys):
    reference = shutil.copytree(text_model_of("qwen3"), tmp_path / "reference")
    objective = {"name": "ipo", "reference": str(reference)}
    trial = Trial(tmp_path, text_model_of("llama"), PAIRS, objective=objective).train(train__stop_at_step=1)
    stored = (trial.out / "reference.safetensors").read_bytes()
    shutil.copytree(text_model_of("mistral"), reference, dirs_exist_ok=True)
    (trial.out / "reference.safetensors").write_bytes(stored[:-1] + b"?")
    assert "the reference model has changed" in trial.refusal(capsys)
    (trial.out / "reference.safetensors").write_bytes(stored)
    assert_like_plain_pytorch(
        trial.train(), tokenized(trial.model), pair_loss(objective, oracle.load(text_model_of("qwen3")))
    )


def test_a_branch_keeps_its_origins_reference_and_one_from_sft_takes_the_branch_point(tmp_path, text_model_of):
    sft = Trial(tmp_path / "sft", text_model_of("llama"), [{"prompt": "Hi", "completion": "Hello"}]).train()
    keys = {"objective__name": "dpo", "checkpoint__every": 1, "checkpoint__resume_from": sft.out}
    dpo = Trial(tmp_path / "dpo", sft.model, PAIRS, checkpoint__restart_schedule=True, **keys).train()
    assert dpo.steps()[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    keys["checkpoint__resume_from"] = dpo.out / "checkpoints/step-1"
    branch = Trial(tmp_path / "branch", sft.model, PAIRS, **keys).train()
    assert [line["loss"] for line in branch.steps()] == pytest.approx(
        [line["loss"] for line in dpo.steps()[1:]], rel=1e-4
    )


@slow
@pytest.mark.parametrize(("name", "loss_type"), [("dpo", "sigmoid"), ("ipo", "ipo")])
def test_five_steps_have_the_losses_of_trl(tmp_path, text_model_of, name, loss_type):
    import datasets
    import trl

    trial = Trial(tmp_path, text_model_of("llama"), PAIRS, objective__name=name, train__steps=5, optim__lr=1e-3).train()
    tokenizer = AutoTokenizer.from_pretrained(trial.model, pad_token="<pad>")
    settings = {"learning_rate": 1e-3, "adam_beta2": 0.95, "adam_epsilon": EPS, "lr_scheduler_type": "constant"}
    settings |= {"per_device_train_batch_size": 5, "max_steps": 5, "logging_steps": 1, "use_cpu": True, "bf16": False}
    config = trl.DPOConfig(tmp_path / "trl", loss_type=[loss_type], report_to=[], save_strategy="no", **settings)
    trainer = trl.DPOTrainer(
        oracle.load(trial.model),
        oracle.load(trial.model),
        config,
        train_dataset=datasets.Dataset.from_list(PAIRS),
        processing_class=tokenizer,
    )
    trainer.train()
    for ours, theirs in zip(trial.steps(), trainer.state.log_history[:5], strict=True):
        assert ours["loss"] == pytest.approx(theirs["loss"], rel=1e-3)
        assert ours["reward_margin"] == pytest.approx(theirs["rewards/margins"], rel=1e-3, abs=1e-5)


def learned_logits(model, row):
    labels = torch.tensor(row["labels"][1:])
    return model(torch.tensor([row["input_ids"]])).logits[0, :-1][labels != -100], labels[labels != -100]


@pytest.mark.parametrize(
    ("kind", "teacher", "keys", "first", "then"),
    [
        ("qwen3", "gemma2", {}, (1, "ddp", 40), ALONE),
        ("llama", "mixtral", {"layout__kernels": "none"}, ALONE, ALONE),
        on_ranks("qwen3_moe", "llama", {}, (3, "fsdp", 40), (2, "ddp", 1, 2)),
        on_ranks("phi", "qwen3", {}, (2, "zero3", 40), (2, "zero2", 4096)),
    ],
)
def test_distillation(tmp_path, model_of, kind, teacher, keys, first, then):
    teacher = model_of(teacher, hidden_size=48, num_hidden_layers=4)
    objective = {"name": "distill", "teacher": str(teacher), "kl_weight": 0.7, "temperature": 2}
    trial, teacher_model = (
        Trial(tmp_path, model_of(kind), objective=objective, **keys),
        oracle.load(teacher).requires_grad_(False),
    )
    train_and_resume(trial, first, then)

    def row_loss(model, row, rows):
        (logits, targets), (theirs, _) = learned_logits(model, row), learned_logits(teacher_model, row)
        kl = ((theirs / 2).softmax(1) * ((theirs / 2).log_softmax(1) - (logits / 2).log_softmax(1))).sum()
        return (0.3 * F.cross_entropy(logits, targets, reduction="sum") + 0.7 * 4 * kl) / oracle.targets_in(rows)

    assert_like_plain_pytorch(trial, trial.rows, row_loss)
    first_line = trial.steps()[0]
    assert first_line["cross_entropy"] == pytest.approx(oracle.evaluate(oracle.load(trial.model), trial.rows), rel=1e-5)
    assert first_line["loss"] == pytest.approx(0.3 * first_line["cross_entropy"] + 2.8 * first_line["kl"])


def test_a_teacher_may_be_quantized_and_padded_but_not_another_tokenizer_or_model(tmp_path, text_model_of, capsys):
    teacher = shutil.copytree(text_model_of("llama", vocab_size=272), tmp_path / "teacher")
    keys = {"objective__name": "distill", "objective__teacher": teacher, "objective__teacher_quantize": "nf4"}
    trial = Trial(
        tmp_path, text_model_of("llama"), [{"text": "the cat sat on the mat"}], train__stop_at_step=2, **keys
    ).train()
    assert trial.steps()[1]["loss"] < trial.steps()[0]["loss"] and trial.steps()[0]["kl"] > 0
    capsys.readouterr()
    assert main(["plan", *trial.words(), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["memory_by_part_gib"]["teacher"] > 0
    shutil.copytree(text_model_of("mistral"), teacher, dirs_exist_ok=True)
    assert "teacher: its content has changed" in trial.refusal(capsys)
    tokenizer = AutoTokenizer.from_pretrained(teacher)
    tokenizer.add_tokens(["<tool>"])
    tokenizer.save_pretrained(teacher)
    (teacher / "model.safetensors").unlink()
    assert "has another tokenizer than the run: 1 tokens differ, such as '<tool>'" in trial.refusal(capsys)


@pytest.fixture
def function(tmp_path):
    (file := tmp_path / "losses.py").write_text(FUNCTIONS)
    return lambda name: f"{file}:{name}"


@pytest.mark.parametrize(
    ("name", "kind", "first", "then"),
    [
        ("smoothed", "gemma2", (1, "ddp", 40), ALONE),
        on_ranks("focal", "qwen3_moe", (3, "ddp", 40), (2, "zero3", 1)),
        on_ranks("smoothed", "phi", (2, "fsdp", 20, 2), (2, "zero1", 4096)),
    ],
)
def test_the_users_own_loss(tmp_path, model_of, function, name, kind, first, then):
    trial = Trial(tmp_path, model_of(kind), objective__name=function(name))
    train_and_resume(trial, first, then)

    def row_loss(model, row, rows):
        logits, targets = learned_logits(model, row)
        losses = F.cross_entropy(logits, targets, reduction="none")
        focal = (1 - (-losses).exp()) ** 2 * losses * (1 + targets % 2)
        smoothed = (losses - 0.1 * logits.log_softmax(1).mean(1)) / len(losses)
        return (focal if name == "focal" else smoothed).sum() / oracle.targets_in(rows)

    assert_like_plain_pytorch(trial, trial.rows, row_loss)
    if name == "smoothed":
        results = [learned_logits(oracle.load(trial.out / "final"), row) for row in trial.rows]
        hits = torch.cat([logits.argmax(1) == targets for logits, targets in results]).float().mean()
        assert trial.evaluations()[-1]["eval_hits"] == pytest.approx(hits.item())


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("mean", "one value for each token"),
        ("detached", "without a gradient"),
        ("broken", "broken failed with AttributeError"),
    ],
)
def test_a_faulty_loss_is_named(tmp_path, model_of, function, capsys, name, words):
    assert main(Trial(tmp_path, model_of("llama")).words(objective__name=function(name))) != 0
    assert words in capsys.readouterr().err
