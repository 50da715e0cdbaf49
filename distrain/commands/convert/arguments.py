"""Reads another trainer's settings file."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import StringConstraints, TypeAdapter, ValidationError

from distrain.errors import UserError
from distrain.recipe.foreign import FOREIGN_NAMES, SPELLINGS
from distrain.recipe.formats import PARSERS, read_keys
from distrain.recipe.section import Texts

Keys = dict[str, Any]
Name = Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True)]

# Keys that tune a trainer's own machinery, or only refine another key. Without them the same is learned.
_NOT_NEEDED = re.compile(
    r"""do_train|do_eval|overwrite_\w+|remove_unused_columns|label_names|length_column_name|disable_tqdm|use_cache
    |log_level\w*|log_on_each_node|logging_(dir|strategy|first_step|nan_inf_filter)|skip_memory_metrics|plot_loss
    |save_safetensors|hub_strategy|(per_device_)?eval_(batch_size|accumulation_steps|do_concat_batches|\w*packing)
    |prediction_loss_only|dataloader_(?!drop_last)\w+|accelerator_config|local_rank|ddp_timeout|ddp_backend|tf32
    |average_tokens_across_devices|gradient_checkpointing_kwargs|attn_implementation|flash_att\w+|\w*liger\w*
    |use_unsloth|\w+_kernels?|cut_cross_entropy|(model|tokenizer)_type|dataset_prepared_path|fsdp_version|pad_to_\w+
    |padding_free|packing_strategy|precompute_ref_\w+|disable_dropout|ref_model_(mixup_alpha|sync_steps)
    |quantize_moe_experts|experts_implementation|use_(scatter|sonic)moe|skip_prepare_dataset|low_cpu_mem_usage|device_map
    |use_vllm|vllm_\w+|cache_implementation|use_transformers_\w+|transformers_continuous_\w+|ds3_gather_for_generation
    |log_(completions|multimodal|unique_prompts)|num_completions_to_print|epsilon(_high)?|delta|(sapo|vespo)_\w+
    |entropy_(target|coef_\w+)|importance_sampling_level|use_bias_correction_kl|num_generations_eval
    |discopop_tau|f_alpha_divergence_coef|assistant_only_loss|dataset_dir|processor_type""",
    re.VERBOSE,
)
_AS_HERE: Keys = {"truncation_mode": "keep_start", "f_divergence_type": "reverse_kl", "mix_strategy": "concat"}
_AS_HERE |= {"chat_template": "tokenizer_default", "dataset_text_field": "text", "simpo_gamma": 0.5}
_AS_HERE |= dict.fromkeys(("top_p", "repetition_penalty", "num_iterations", "top_entropy_quantile"), 1)
_AS_HERE |= {"multi_objective_aggregation": "sum_then_normalize"}
# Each trainer is known by these keys, and has these defaults where they are not Trainer's.
_TRAINERS: dict[str, tuple[str, Keys]] = {
    "Axolotl": (
        "base_model micro_batch_size sequence_len num_epochs rl",
        {"output_dir": "./model-out", "max_seq_length": 512, "excess_length_strategy": "drop", "bf16": "auto"}
        | {"per_device_train_batch_size": 1, "num_train_epochs": 1, "lr_scheduler_type": "cosine", "logging_steps": 10}
        | {"warmup_ratio": 0.03, "save_total_limit": 4, "train_mode": "full", "lora_dropout": 0.0},
    ),
    "LLaMA-Factory": (
        "stage finetuning_type cutoff_len template",
        {"max_seq_length": 2048, "train_mode": "lora", "lora_rank": 8, "lora_dropout": 0.0, "dataset_dir": "data"},
    ),
}
# TRL's files are Trainer's with some of these keys. Where they are silent, its SFT has these defaults.
_TRL_KEYS = """use_peft lora_r lora_target_modules dataset_text_field dataset_train_split dataset_test_split
    dataset_config datasets dataset_num_proc dataset_kwargs max_length packing padding_free completion_only_loss
    assistant_only_loss chat_template_path model_init_kwargs loss_type eos_token activation_offloading"""
TRL_DEFAULTS: Keys = {"learning_rate": 2e-5, "max_seq_length": 1024, "logging_steps": 10, "bf16": "auto"}


class Arguments:
    """The keys of a settings file, with a record of which were converted and why the others were not.

    Its methods take a setting by the name that it has in `foreign.SPELLINGS`, and find it under any spelling.
    """

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise UserError(f"There is no file {path}. --from takes another trainer's settings, as JSON or YAML.")
        if path.suffix.lower() == ".bin":
            raise UserError(f"{path} is a pickle. Load it where you trust it, and save its to_json_string().")
        self.path = path
        self.given = read_keys(path, None if path.suffix.lower() in PARSERS else ".json")
        if self.given.keys() >= {"model", "train_dataset"}:
            raise UserError(f"{path} is in LLaMA-Factory's v1 format, which is not read. Convert a file with `stage`.")
        known = (name for name, (marks, _) in _TRAINERS.items() if any(map(self.given.get, marks.split())))
        self.trainer = next(known, "Trainer")
        self.defaults = dict(_TRAINERS[self.trainer][1]) if self.trainer in _TRAINERS else {}
        is_firefly = bool(self.given.keys() & {"train_mode", "template_name", "lora_rank"})
        self.is_trl = self.trainer == "Trainer" and not is_firefly and bool(self.given.keys() & _TRL_KEYS.split())
        self.defaults |= TRL_DEFAULTS if self.is_trl else {}
        self.defaults_taken: Keys = {}
        self.read: set[str] = set()
        self.reasons: dict[str, str] = {}
        self.notes: list[str] = []

    def spelled(self, *settings: str) -> list[str]:
        """The file's keys that give these settings a value. to_json_string() writes <HUB_TOKEN>, set or not."""
        names = (name for setting in settings for name in SPELLINGS[setting])
        return [name for name in names if self.given.get(name) not in (None, "", f"<{name.upper()}>")]

    def take(self, setting: str, kind: Any, default: Any = None) -> Any:
        """The file's value, else the default of its trainer, else `default`."""
        names = self.spelled(setting)
        if not names:
            if setting in self.defaults:
                self.defaults_taken[setting] = self.defaults[setting]
            return self.defaults.get(setting, default)
        name = next(filter(self.given.get, names), names[0])
        self.read |= {other for other in names if self.given[other] == self.given[name]}
        try:
            return TypeAdapter(kind).validate_python(self.given[name])
        except ValidationError as error:
            wanted = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise UserError(f"{self.path}: {name} cannot be {self.given[name]!r:.60}. {wanted}.") from None

    def take_names(self, setting: str) -> list[str]:
        """A list, which may be text with commas."""
        return [name.strip() for text in self.take(setting, Texts, ()) for name in text.split(",") if name.strip()]

    def leave(self, settings: str, reason: str = "") -> None:
        """Reports the settings as not carried over, by default with what the table of foreign keys says."""
        names = (name for name in self.spelled(*settings.split()) if not self._is_off(name))
        self.reasons |= {name: reason or _advice(name) for name in names}

    def fill_in(self, key: str, placeholder: str, cause: str = "the file does not name it") -> str:
        self.notes.append(f"Fill in {key}: {cause}.")
        return placeholder

    def lost(self) -> dict[str, str]:
        """The keys that asked for something and were not carried over, each with the reason."""
        unread = [key for key in self.given if key not in self.read and not self._is_off(key)]
        return {key: _advice(key) for key in unread if not _NOT_NEEDED.fullmatch(str(key))} | self.reasons

    def not_needed(self) -> list[str]:
        lost = self.lost()
        return [key for key in self.given if key not in self.read and key not in lost]

    def _is_off(self, key: str) -> bool:
        value = self.given[key]
        if key == "plugins" and isinstance(value, list):
            value = [name for name in value if not re.search("liger|cut_cross_entropy|kernels", str(name))]
        return not value or value in ("no", f"<{str(key).upper()}>", _AS_HERE.get(key))


def _advice(key: str) -> str:
    ours = FOREIGN_NAMES.get(key, "no key: distrain has no such setting")
    return ours.removeprefix("no key: ") if ours.startswith("no key") else f"see {ours}"


def given(**keys: Any) -> Keys:
    return {key: value for key, value in keys.items() if value is not None}
