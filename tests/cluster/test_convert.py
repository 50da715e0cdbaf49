"""`distrain init --from`. Expected values are what Trainer would do with the same file."""

import json
from pathlib import Path

import pytest

from distrain import load_recipe
from distrain.modules.patterns import select
from tests.support import oracle, tiny
from tests.support.published import tensors_in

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
        (
            {"eval_file": "e.jsonl", "eval_strategy": "epoch", "load_best_model_at_end": True},
            {"train.eval_every": "epoch", "train.best.metric": "eval_loss", "checkpoint.every_minutes": None},
            None,
        ),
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


AXOLOTL = {"base_model": "org/model", "learning_rate": 1e-4, "datasets": [{"path": "rows.jsonl", "split": "train"}]}
FACTORY = {"model_name_or_path": "org/model", "stage": "sft", "dataset": "chats"}
HUB_ROWS = {"path": "org/rows", "name": "en", "split": "train[:5%]", "type": "chat_template", "field_messages": "turns"}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (
            AXOLOTL | {"micro_batch_size": 2, "gradient_accumulation_steps": 4, "max_grad_norm": None},
            {"train.global_batch_size": 8, "train.epochs": 1, "model.lora": None, "optim.max_grad_norm": 1}
            | {"optim.schedule": "cosine", "optim.warmup_ratio": 0.03, "data.overlong": "drop", "checkpoint.keep": 4}
            | {"data.train.0.split": None, "checkpoint.every_epoch": True, "train.precision": "auto", "log.to": []},
        ),
        (
            AXOLOTL | {"adapter": "qlora", "lora_r": 8, "lora_target_linear": True, "loraplus_lr_ratio": 16},
            {"model.quantize": "nf4", "model.lora.rank": 8, "model.lora.dropout": 0, "optim.groups.0.lr_scale": 16},
        ),
        (
            AXOLOTL | {"datasets": [HUB_ROWS], "val_set_size": 50, "eval_steps": 5, "early_stopping_patience": 3},
            {"data.train.0.columns": {"messages": "turns"}, "data.train.0.subset": "en", "data.eval_rows": 50}
            | {"train.eval_every": 5, "train.best": {"metric": "eval_loss", "mode": "min", "patience": 3}},
        ),
        (
            AXOLOTL | {"special_tokens": {"pad_token": "<pad>"}, "tokens": ["<a,b>"], "chat_template": "chatml"},
            {"model.special_tokens.pad": "<pad>", "model.new_tokens": ["<a,b>"], "data.chat_template": "chatml"},
        ),
        (AXOLOTL | {"rl": "dpo", "rl_beta": 0.2}, {"objective.name": "dpo", "objective.beta": 0.2}),
        (AXOLOTL | {"rl": "dpo", "trl": {"beta": 0.3}}, {"objective.beta": 0.3}),
        (
            AXOLOTL | {"fsdp_config": {"a": 1}, "dp_shard_size": 2, "dp_replicate_size": 2, "context_parallel_size": 2},
            {"layout.context_parallel": 2, "layout.shard_ranks": 4},
        ),
        (
            AXOLOTL
            | {"adapter": "lora", "lora_target_modules": r"model.text.layers.[\d]+.(mlp|self_attn).(up|q)_proj"}
            | {"unfrozen_parameters": ["^model.language_model.*", "lm_head"], "plugins": ["a.liger.LigerPlugin"]}
            | {"datasets": [HUB_ROWS | {"roles": {"user": ["human"]}, "field_thinking": "thinking"}]},
            {"model.lora.targets": ["up_proj", "q_proj"], "model.freeze": []},
        ),
        (AXOLOTL | {"rl": "orpo", "orpo_alpha": 0.3}, {"objective.name": "orpo", "objective.beta": 0.3}),
        (AXOLOTL | {"rl": "simpo", "simpo_gamma": 1}, {"objective.gamma": 1, "objective.sft_weight": 1}),
        (
            FACTORY | {"dataset": "chats, orca", "max_samples": 9, "val_size": 0.1, "lora_target": "all"},
            {"data.train.0.path": "data/chats.json", "data.train.1.columns": {"instruction": "question"}}
            | {"data.train.1.limit": 9, "data.eval_fraction": 0.1, "data.max_length": 2048, "train.epochs": 3}
            | {"model.lora.rank": 8, "model.lora.alpha": 16, "model.lora.targets": None},
        ),
        (
            FACTORY | {"stage": "dpo", "pref_loss": "simpo", "pref_beta": 2.5, "quantization_bit": 4},
            {"objective.name": "simpo", "objective.beta": 2.5, "objective.sft_weight": 0, "model.quantize": "nf4"},
        ),
        (
            FACTORY | {"stage": "dpo", "pref_ftx": 0.5, "adapter_name_or_path": "saves/sft", "eval_on_start": True},
            {"objective.sft_weight": 0.5, "model.adapter": "saves/sft", "train.eval_at_start": True},
        ),
        (
            FACTORY | {"dataset": "photos", "freeze_multi_modal_projector": False},
            {"data.train.0.columns": {"images": "files"}, "data.max_pixels": 768**2, "model.train_vision": "projector"},
        ),
        (
            AXOLOTL | {"processor_type": "AutoProcessor", "image_size": 512},
            {"data.max_pixels": 512**2, "model.train_vision": True},
        ),
        (FIREFLY | {"task_type": "dpo", "template_name": None}, {"objective.name": "dpo", "optim.lr": 2e-4}),
        (
            {"loss_type": ["sigmoid_norm", "sft"], "loss_weights": [1, 0.2], "load_best_model_at_end": True}
            | {"metric_for_best_model": "rewards/accuracies"},
            {"objective.length_normalized": True, "objective.sft_weight": 0.2, "optim.lr": 1e-6}
            | {"train.best.metric": "eval_reward_accuracy", "train.best.mode": "max"},
        ),
    ],
)
def test_keys_mean_what_they_mean_to_other_trainers(convert, arguments, expected):
    Path("data").mkdir()
    orca = {"hf_hub_url": "org/orca", "columns": {"prompt": "question", "system": "system"}}
    files = {"chats": {"file_name": "chats.json"}, "photos": {"file_name": "p.json", "columns": {"images": "files"}}}
    Path("data/dataset_info.json").write_text(json.dumps(files | {"orca": orca}))
    said = convert(arguments).out
    assert converted(*expected) == expected
    assert "Not carried over" not in said


@pytest.mark.parametrize(
    ("arguments", "line"),
    [
        (FACTORY, "Fill in the path of the data set chats"),
        (FACTORY | {"finetuning_type": "freeze"}, "Fill in model.freeze"),
        (AXOLOTL | {"adapter": "lora", "lora_target_modules": r"layers\.\d+"}, "Fill in model.lora.targets"),
        (AXOLOTL | {"tensor_parallel_size": 2}, "tensor_parallel_size: there is no tensor parallelism"),
        (AXOLOTL | {"context_parallel_size": 2, "deepspeed": "z.json"}, "context_parallel_size: layout.context_"),
        (AXOLOTL | {"datasets": [{"path": "a/b", "roles_to_train": ["user"]}]}, "datasets.roles_to_train: "),
        (AXOLOTL | {"sample_packing": True}, "sample_packing: sequence packing is always on"),
        (AXOLOTL | {"chat_template": "llama3"}, "chat_template: see data.chat_template"),
        (AXOLOTL | {"datasets": [{"path": "a/b", "type": "jeopardy"}]}, "datasets.type: "),
        (AXOLOTL | {"datasets": [{"path": "a/b", "shards": 4}]}, "datasets.shards: "),
    ],
)
def test_what_needs_the_user_is_said(convert, arguments, line):
    assert line in convert(arguments).out


@pytest.mark.parametrize(("layers", "trained"), [(3, [21, 22, 23]), (-2, [0, 1])])
def test_only_the_layers_that_llama_factory_trains_stay_unfrozen(convert, layers, trained):
    Path("model").mkdir()
    Path("model/config.json").write_text('{"num_hidden_layers": 24}')
    convert(FACTORY | {"model_name_or_path": "model", "finetuning_type": "freeze", "freeze_trainable_layers": layers})
    names = ["model.embed_tokens", *(f"model.layers.{n}.mlp" for n in range(24)), "model.norm", "lm_head"]
    frozen = select(load_recipe("args.py").model.freeze, names, "model.freeze")
    assert [name for name in names if name not in frozen] == [f"model.layers.{n}.mlp" for n in trained]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "keys", "trained"),
    [
        ("phi", {}, "model.layers.1."),
        ("gpt2", {"freeze_trainable_layers": -1}, "transformer.h.0."),
        (
            "qwen3",  # its head is tied
            {"freeze_trainable_modules": "mlp", "freeze_extra_modules": "lm_head"},
            ("model.layers.1.mlp.", "model.embed_tokens."),
        ),
    ],
)
def test_llama_factorys_freeze_trains_on_any_architecture(convert, distrain, model_of, kind, keys, trained):
    freeze = {"model_name_or_path": str(model_of(kind)), "finetuning_type": "freeze", "freeze_trainable_layers": 1}
    convert(FACTORY | freeze | {"max_steps": 1, "learning_rate": 0.01, "cutoff_len": 64, "output_dir": "run"} | keys)
    assert distrain("args.py", f"data.train={tiny.write_jsonl(Path('rows.jsonl'), tiny.make_rows())}").status == 0
    before, after = tensors_in(model_of(kind)), tensors_in(Path("run/final"))
    changed = {name for name in before if not before[name].equal(after[name])}
    assert changed == {name for name in before if name.startswith(trained)}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "phi", "gpt2", None])
def test_a_silent_trl_file_gets_the_defaults_of_trl_and_peft(convert, model_of, kind):
    import peft

    trl = pytest.importorskip("trl")
    said = convert({"model_name_or_path": str(model_of(kind)) if kind else "org/model", "use_peft": True}).out
    theirs, lora = trl.SFTConfig(use_cpu=True, bf16=False), trl.get_peft_config(trl.ModelConfig(use_peft=True))
    lora.fan_in_fan_out = kind == "gpt2"
    targets = peft.get_peft_model(oracle.load(model_of(kind or "llama")), lora).peft_config["default"].target_modules
    expected = {
        "optim.lr": theirs.learning_rate,
        "data.max_length": theirs.max_length,
        "log.every": theirs.logging_steps,
    }
    expected |= {
        "model.lora.rank": lora.r,
        "model.lora.alpha": lora.lora_alpha,
        "model.lora.dropout": lora.lora_dropout,
    }
    assert converted(*expected) == expected
    assert set(load_recipe("args.py").model.lora.targets) == targets
    assert "PEFT's default" in said and "learning_rate 2e-05" in said


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_configs_of_the_installed_trl(convert):
    trl = pytest.importorskip("trl")
    from trl.experimental.cpo import CPOConfig
    from trl.experimental.orpo import ORPOConfig

    for config, keys, name in [
        (trl.SFTConfig, {}, "lm"),
        (trl.DPOConfig, {}, "dpo"),
        (trl.DPOConfig, {"loss_type": ["ipo"]}, "ipo"),
        (CPOConfig, {"loss_type": "simpo"}, "simpo"),
        (ORPOConfig, {}, "orpo"),
        (trl.GRPOConfig, {}, "grpo"),
        *((other, {}, None) for other in (CPOConfig, trl.KTOConfig, trl.RLOOConfig, trl.RewardConfig)),
    ]:
        Path("args.py").unlink(missing_ok=True)
        said = convert(json.loads(config(use_cpu=True, bf16=False, **keys).to_json_string()))
        if name:
            assert converted("objective.name") == {"objective.name": name} and "no such setting" not in said.out
        else:
            assert said.status == 2 and "distrain trains only" in said.err


def test_a_grpo_file_of_trl(convert):
    keys = {"num_generations": 4, "per_device_train_batch_size": 8, "gradient_accumulation_steps": 3, "beta": 0.04}
    keys |= {"loss_type": "dr_grpo", "scale_rewards": "none", "temperature": 0.9, "top_p": 0.9, "num_iterations": 2}
    said = convert(
        keys | {"reward_funcs": ["accuracy_reward", "my.file.form"], "reward_weights": [1, 0.5]}, "--ranks", "2"
    )
    expected = {
        "objective.rewards": ["trl.rewards:accuracy_reward", "my.file:form"],
        **{"objective.reward_weights": [1, 0.5], "objective.average": "constant", "objective.scale_rewards": False},
        **{"rollout.samples": 4, "rollout.max_new_tokens": 512, "rollout.temperature": 0.9, "objective.beta": 0.04},
        **{"train.global_batch_size": 12, "optim.lr": 1e-6, "data.prompt_style": "plain", "data.max_length": None},
    }
    assert converted(*expected) == expected
    assert "top_p: only rollout.temperature" in said.out and "num_iterations: each step samples" in said.out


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
        ({"task_type": "kto"}, "task_type 'kto', and distrain trains only"),
        ({"model": "a/b", "train_dataset": "c", "peft_config": {}}, "v1 format"),
        ({"stage": "rm"}, "stage 'rm'"),
        ({"base_model": "a/b", "rl": "grpo"}, "rl 'grpo'"),
        ({"base_model": "a/b", "reward_model": True}, "a reward model"),
        ({"stage": "dpo", "pref_loss": "hinge"}, "the loss hinge"),
        ({"loss_type": ["sigmoid", "ipo"]}, "the loss sigmoid + ipo"),
        ({"stage": "sft", "finetuning_type": "oft"}, "is for OFT"),
        ({"stage": "sft", "do_predict": True}, "is for prediction"),
        ({"base_model": "a/b", "qat": {"weight_dtype": "int4"}}, "quantization-aware"),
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
