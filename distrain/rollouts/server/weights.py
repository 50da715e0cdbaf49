"""Writes the live weights, in a form that the server loads, into a folder that it shares with the ranks."""

import logging
import uuid
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file

from distrain.checkpoint.format import WEIGHTS, Checkpoint, Progress
from distrain.checkpoint.identity import Identity
from distrain.checkpoint.writer import CheckpointWriter
from distrain.engines.base import Engine
from distrain.errors import RunError
from distrain.models.source import ADAPTER_CONFIG, ModelSource, locate
from distrain.recipe import CheckpointConfig
from distrain.results.companions import BASE_FOLDER
from distrain.results.export import export
from distrain.results.metadata import ModelMetadata
from distrain.results.result_form import Form, form_for
from distrain.runtime.files import remove
from distrain.runtime.run_folder import RunFolder

# Keys of PEFT's config that one of the servers refuses, or ignores in silence.
_BEYOND_PLAIN_LORA = {
    "use_dora": "it is DoRA",
    "modules_to_save": "it trains whole modules",
    "trainable_token_indices": "it trains token rows",
    "target_parameters": "it adapts fused experts",
    "rank_pattern": "its ranks differ",
    "alpha_pattern": "its alphas differ",
    "lora_bias": "it has biases",
    "layer_replication": "it repeats layers",
}


@dataclass(frozen=True)
class Published:
    """One step's weights. Nothing else ever has their name or their paths: the servers cache by those."""

    name: str
    model: Path | None = None  # whole weights: the step's, or the adapter's base where the server's own differs
    adapter: Path | None = None


class WeightsFolder:
    """A folder of this run's own. The ranks write their shards there, and rank 0 joins them."""

    def __init__(self, path: Path, engine: Engine, metadata: ModelMetadata, identity: Identity) -> None:
        self.path, self._engine, self._metadata = path, engine, metadata
        self.form, self.reason = _form_of(metadata)
        self.prefix = f"distrain-{identity.run_id}-"
        self._start = uuid.uuid4().hex[:8]  # a resume may take a step again, with other weights
        self._shards = RunFolder(path / "shards")
        world = replace(engine.world, saving_group=engine.world.patient_group)  # a checkpoint may be using the other
        self._writer = CheckpointWriter(self._shards, CheckpointConfig(), world, identity, metadata.write)
        self._writer.log_level = logging.DEBUG

    def publish(self, step: int) -> Published:
        """All ranks call it."""
        pieces = (piece for piece in self._engine.state_to_save() if piece.key.startswith(WEIGHTS))
        self._writer.save(pieces, Progress(step), background=False)
        return self._engine.world.on_rank0(lambda: self._join(step))

    def _join(self, step: int) -> Published:
        name = f"{self.prefix}{self._start}-step-{step}"
        source = replace(locate(str(self._shards.checkpoint(step))), is_verified=True)
        try:
            if self.form is Form.MODEL:
                # Without a `start` they are rounded to nearest, as they are for the trainer's own forward pass.
                source = replace(source, notes=source.notes | {"start": None})
                export(source, self._metadata.spec, self.path / name, merge=True)
                return Published(name, model=self.path / name)
            self._write_adapter(source, self.path / name)
            base = self._base(source) if self.form is Form.ADAPTER_WITH_BASE else None
            return Published(name, base, self.path / name)
        finally:
            remove(self._shards.path)

    def _write_adapter(self, source: ModelSource, folder: Path) -> None:
        """A checkpoint has it under PEFT's names already, so no model is built, as an export would at each step."""
        assert source.checkpoint
        checkpoint, adapter = Checkpoint(source.checkpoint), self._engine.lazy_model.adapter
        assert adapter
        tensors = {name: checkpoint.read(WEIGHTS + name).to(self._engine.context.dtype) for name in adapter.tensors}
        try:
            folder.mkdir()
            save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
            (folder / ADAPTER_CONFIG).write_bytes(Path(source.folder, ADAPTER_CONFIG).read_bytes())
        except (OSError, SafetensorError) as error:
            raise RunError(
                f"Could not write {folder}: {error}. Free some space, or set rollout.weights_dir."
            ) from error

    def _base(self, source: ModelSource) -> Path:
        """As it is in training, such as after quantization. It is written once."""
        folder = self.path / f"{self.prefix}{self._start}-base"
        if not folder.exists():
            export(source, self._metadata.spec, folder)
        return folder / BASE_FOLDER

    def remove(self, published: Published) -> None:
        remove(self.path / published.name)

    def clear(self) -> None:
        remove(self.path)


def _form_of(metadata: ModelMetadata) -> tuple[Form, str | None]:
    """What the server must load to be the model in training, and why an adapter alone would not do."""
    adapter = metadata.lazy_model.adapter
    if not (adapter and metadata.source):
        return Form.MODEL, None
    config: Any = adapter.config
    for key, reason in _BEYOND_PLAIN_LORA.items():
        if getattr(config, key, None):
            return Form.MODEL, reason
    if config.bias != "none":
        return Form.MODEL, "it trains biases"
    if adapter.adjusts_base:
        return Form.MODEL, "it has changed its base"
    return form_for(metadata.lazy_model, metadata.source, {}, metadata.notes)  # each request names the stop tokens
