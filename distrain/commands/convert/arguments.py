"""Reads a TrainingArguments file."""

from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from distrain.errors import UserError
from distrain.recipe.formats import PARSERS, read_keys

# Keys that tune Trainer's own machinery. Leaving them out changes nothing that is learned.
_NOT_NEEDED = {
    *("do_train", "do_eval", "overwrite_output_dir", "remove_unused_columns", "label_names", "length_column_name"),
    *("disable_tqdm", "log_level", "log_level_replica", "log_on_each_node", "logging_dir", "logging_strategy"),
    *("logging_first_step", "logging_nan_inf_filter", "skip_memory_metrics", "save_safetensors", "hub_strategy"),
    *("per_device_eval_batch_size", "eval_accumulation_steps", "eval_do_concat_batches", "prediction_loss_only"),
    *("dataloader_num_workers", "dataloader_pin_memory", "dataloader_persistent_workers", "dataloader_in_order"),
    *("dataloader_prefetch_factor", "accelerator_config", "local_rank", "ddp_timeout", "ddp_backend", "use_cache"),
    *("average_tokens_across_devices", "gradient_checkpointing_kwargs", "attn_implementation", "use_liger_kernel"),
    "use_unsloth",
}
_ADVICE = {
    "template_name": "the tokenizer's chat template is used; data.chat_template chooses another",
    "resume_from_checkpoint": "Trainer's checkpoints cannot be resumed; model.path can start from their weights",
    "data_seed": "seed sets the order of the rows too",
    "fsdp_config": "the decoder layers are sharded, without settings",
    "packing": "rows are never padded, but a batch counts examples: raise global_batch_size to match",
    "group_by_length": "rows are never padded, so they are not sorted by length",
    "dataloader_drop_last": "the last, short batch is kept",
    "push_to_hub": "upload the run's final/ folder with `hf upload`",
    "hub_token": "set HF_TOKEN in the environment",
    "token": "set HF_TOKEN in the environment",
    "use_cpu": "hide the GPUs with CUDA_VISIBLE_DEVICES=",
}


class Arguments:
    """The keys of a TrainingArguments file, with a record of which were converted and why the others were not."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise UserError(f"There is no file {path}. --from takes what TrainingArguments.to_json_string() gives.")
        if path.suffix.lower() == ".bin":
            raise UserError(f"{path} is a pickle. Load it where you trust it, and save its to_json_string().")
        self.path = path
        self._given = read_keys(path, None if path.suffix.lower() in PARSERS else ".json")
        self._read: set[str] = set()
        self._reasons: dict[str, str] = {}
        self.notes: list[str] = []

    def has(self, *names: str) -> bool:
        return any(self._given.get(name) not in (None, "") for name in names)

    def take(self, names: str, kind: Any, default: Any = None) -> Any:
        """The value under the first of `names` (one key's spellings, between spaces) that has one."""
        name = next((name for name in names.split() if self.has(name)), None)
        if name is None:
            return default
        self._read.add(name)
        try:
            return TypeAdapter(kind).validate_python(self._given[name])
        except ValidationError as error:
            wanted = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise UserError(f"{self.path}: {name} cannot be {self._given[name]!r:.60}. {wanted}.") from None

    def leave(self, names: str, reason: str) -> None:
        self._reasons |= {name: reason for name in names.split() if self.has(name)}

    def is_null(self, name: str) -> bool:
        return name in self._given and self._given[name] is None

    def was_understood(self) -> bool:
        return bool(self._read)

    def lost(self) -> dict[str, str]:
        """The keys that asked for something and were not carried over, each with the reason."""
        unread = [key for key in self._given if key not in self._read and not self._asks_nothing(key)]
        reasons = {key: _ADVICE.get(key, "distrain has no such setting") for key in unread}
        return reasons | {key: reason for key, reason in self._reasons.items() if not self._is_off(key)}

    def not_needed(self) -> list[str]:
        lost = self.lost()
        return [key for key in self._given if key not in self._read and key not in lost]

    def _asks_nothing(self, key: str) -> bool:
        return key in _NOT_NEEDED or self._is_off(key)

    def _is_off(self, key: str) -> bool:
        value = self._given[key]
        masked = f"<{str(key).upper()}>"  # to_json_string() writes <HUB_TOKEN>, set or not
        return not value or value in ("no", masked)
