"""What a run's start-up summary says about the tensors of its base model."""

from distrain.models.lazy_model import LazyModel
from distrain.models.spec import ModelSpec
from distrain.models.stored_formats import DequantizedWeights
from distrain.models.weight_sources import UNTIED


def loading_notes(lazy_model: LazyModel, spec: ModelSpec) -> list[str]:
    notes = _notes_on_the_base(lazy_model)
    if line := lazy_model.code_to_find_mtp_layers:
        notes.append(f"to find the result's MTP layers, transformers' generate(use_mtp=True) first needs: {line}")
    trained_on = spec.adapter and spec.adapter.notes.get("base", {}).get("fingerprint")
    if spec.source and trained_on and trained_on != spec.source.fingerprint:
        notes.append("model.adapter was trained on another base than model.path")
    return notes


def _notes_on_the_base(lazy_model: LazyModel) -> list[str]:
    base, notes = lazy_model.base, []
    if base and isinstance(base.stored, DequantizedWeights):
        stored = base.stored.format
        fate = "used as it is" if stored == lazy_model.quantization else "dequantized as it is read"
        notes.append(f"the base is stored in {stored}, and is {fate}; a full or merged result is unquantized")
    if base and base.unused:
        groups = list(dict.fromkeys(_group_of(name) for name in base.unused))
        notes.append(
            f"{len(base.unused):,} stored tensors that no row passes through are not loaded; a full or merged "
            f"result carries them: {', '.join(groups[:6])}" + (", ..." if len(groups) > 6 else "")
        )
    if base and (added := lazy_model.missing()):
        notes.append(f"{len(added):,} tensors that the base does not have start from the seed: {', '.join(added[:5])}")
    if lazy_model.config_changes.items() >= UNTIED.items():
        notes.append("the base's head differs from its embedding, so they are not tied, whatever its config says")
    return notes


def _group_of(name: str) -> str:
    parts = name.split(".")
    return ".".join(parts[: 3 if parts[1:2] == ["layers"] else 2 if parts[0] == "model" else 1])
