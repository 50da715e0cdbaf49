"""`distrain init --from`. Expected values are what Trainer would do with the same file."""

import json
from pathlib import Path

import pytest

from distrain import load_recipe

FIREFLY = {
    "output_dir": "output/bot",
    "model_name_or_path": "org/model",
    "train_file": "./data/chats.jsonl",
    "train_mode": "qlora",
    "template_name": "qwen",
    "num_train_epochs": 1,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 16,
    "learning_rate": 2e-4,
    "max_seq_length": 1024,
    "save_steps": 100,
    "save_total_limit": 1,
    "lr_scheduler_type": "constant_with_warmup",
    "warmup_steps": 50,
    "lora_rank": 64,
    "lora_alpha": 16,
    "lora_dropout": 0.05,
    "optim": "paged_adamw_32bit",
    "fp16": True,
    "report_to": "tensorboard",
    "max_grad_norm": 0.3,
    "remove_unused_columns": False,
}


@pytest.fixture
def convert(distrain):
    def run(arguments, *words):
        Path("args.json").write_text(json.dumps(arguments))
        return distrain("init", "--from", "args.json", *words)

    return run


def converted(*dotted_keys):
    values = []
    for key in dotted_keys:
        value = load_recipe("args.py").model_dump(mode="json")
        for part in key.split("."):
            value = value[int(part) if part.isdecimal() else part]
        values.append(value)
    return dict(zip(dotted_keys, values, strict=True))


def test_a_firefly_file(convert):
    said = convert(FIREFLY, "--ranks", "4").out
    expected = {
        "output_dir": "output/bot",
        "model.path": "org/model",
        "model.quantize": "nf4",
        "model.lora.rank": 64,
        "model.lora.alpha": 16,
        "model.lora.dropout": 0.05,
        "data.train.0.path": "./data/chats.jsonl",
        "data.max_length": 1024,
        "train.global_batch_size": 128,
        "train.epochs": 1,
        "train.precision": "fp16",
        "optim.name": "paged_adamw_32bit",
        "optim.lr": 2e-4,
        "optim.schedule": "constant",
        "optim.warmup_steps": 50,
        "optim.max_grad_norm": 0.3,
        "checkpoint.every": 100,
        "checkpoint.keep": 1,
        "log.to": ["tensorboard"],
    }
    assert converted(*expected) == expected
    assert "Not carried over:\n  template_name: " in said and "remove_unused_columns" in said


@pytest.mark.slow
def test_defaults_are_those_of_the_real_training_arguments(convert):
    from transformers import TrainingArguments

    theirs = TrainingArguments(use_cpu=True)
    expected = {
        "seed": theirs.seed,
        "train.epochs": theirs.num_train_epochs,
        "train.global_batch_size": theirs.per_device_train_batch_size,
        "optim.lr": theirs.learning_rate,
        "optim.betas": [theirs.adam_beta1, theirs.adam_beta2],
        "optim.schedule": theirs.lr_scheduler_type.value,
        "optim.max_grad_norm": theirs.max_grad_norm,
        "checkpoint.keep_every": theirs.save_steps,
        "log.every": theirs.logging_steps,
    }
    for arguments in [{"output_dir": "out"}, json.loads(theirs.to_json_string())]:
        Path("args.py").unlink(missing_ok=True)
        said = convert(arguments).out
        assert converted(*expected) == expected
        assert "Fill in model.path" in said and "no such setting" not in said


@pytest.mark.parametrize(
    ("arguments", "expected", "lost"),
    [
        ({"max_steps": 200, "num_train_epochs": 3}, {"train.steps": 200}, "num_train_epochs"),
        ({"max_steps": 200, "save_steps": 0.25}, {"checkpoint.every": 50}, None),
        ({"save_steps": 0.25}, {"checkpoint.every": 500}, "save_steps"),
        ({"save_strategy": "epoch"}, {"checkpoint.every": None, "checkpoint.every_epoch": True}, None),
        ({"warmup_steps": 0.1}, {"optim.warmup_ratio": 0.1}, None),
        ({"warmup_steps": 0, "warmup_ratio": 0.03}, {"optim.warmup_ratio": 0.03}, None),
        ({"lr_scheduler_type": "constant", "warmup_steps": 9}, {"optim.warmup_steps": None}, "warmup_steps"),
        ({"lr_scheduler_type": "polynomial"}, {"optim.schedule": "linear"}, "lr_scheduler_type"),
        (
            {
                "lr_scheduler_type": "cosine_with_min_lr",
                "learning_rate": "4e-4",
                "lr_scheduler_kwargs": {"min_lr": 1e-4},
            },
            {"optim.schedule": "cosine", "optim.min_lr_ratio": 0.25},
            None,
        ),
        ({"lr_scheduler_type": "Cosine "}, {"optim.schedule": "cosine"}, None),
        ({"max_grad_norm": 0}, {"optim.max_grad_norm": None}, None),
        ({"optim": "adafactor"}, {"optim.name": "adamw"}, "optim"),
        ({"eval_file": "e.jsonl", "eval_strategy": "steps", "logging_steps": 7}, {"train.eval_every": 7}, None),
        ({"train_mode": "full", "lora_rank": 8}, {"model.lora": None}, "lora_rank"),
        ({"lora_r": 8, "target_modules": "q_proj,v_proj"}, {"model.lora.targets": ["q_proj", "v_proj"]}, None),
        ({"report_to": ["wandb", "mlflow"]}, {"log.to": ["wandb"]}, "report_to"),
        ({"report_to": "none"}, {"log.to": []}, None),
        ({"deepspeed": "ds.json"}, {"layout.deepspeed": "ds.json"}, None),
        ({"fsdp": "full_shard auto_wrap"}, {"layout.engine": "fsdp"}, None),
        ({"seed": 1, "neftune_noise_alpha": 5}, {"seed": 1}, "neftune_noise_alpha"),
    ],
)
def test_keys_mean_what_they_mean_to_trainer(convert, arguments, expected, lost):
    said = convert(arguments).out
    assert converted(*expected) == expected
    assert f"Not carried over:\n  {lost}: " in said if lost else "Not carried over" not in said


def test_text_stays_text_and_secrets_stay_out(convert):
    awkward = 'a"""\'\\n\n{b} 中 \u2028'
    said = convert({"output_dir": awkward, "run_name": 'C:\\new "é"', "x\nraise SystemExit": 1, "hub_token": "hunter2"})
    assert converted("output_dir", "log.name") == {"output_dir": awkward, "log.name": 'C:\\new "é"'}
    assert "hub_token" in said.out and "hunter2" not in said.out + Path("args.py").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"learning_rate": "fast"}, "learning_rate cannot be 'fast'"),
        ({"per_device_train_batch_size": 0}, "per_device_train_batch_size cannot be 0"),
        ({"bf16": True, "fp16": True}, "both true"),
        ({"task_type": "dpo"}, "only sft and pretrain"),
        ({"zero_optimization": {"stage": 3}}, "none of Trainer's keys"),
        ([FIREFLY], "must hold keys"),
    ],
)
def test_refusals(convert, arguments, message):
    refused = convert(arguments)
    assert refused.status == 2 and message in refused.err and not Path("args.py").exists()


def test_a_recipe_is_never_replaced(convert):
    Path("args.py").write_text("mine")
    assert convert(FIREFLY).status == 2 and Path("args.py").read_text() == "mine"
    assert convert(FIREFLY, "other").status == 0 and load_recipe("other.py").model.path == "org/model"
