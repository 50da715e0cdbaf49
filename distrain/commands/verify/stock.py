"""The reference: what was saved, loaded by stock transformers and PEFT, and run a document at a time."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from distrain.data.row import IGNORE_INDEX, Row
from distrain.kernels.images import ImageForward
from distrain.models.source import locate
from distrain.models.spec import ModelSpec, read_config
from distrain.results.export import export


@torch.no_grad()
def stock_losses(checkpoint: Path, spec: ModelSpec, rows: Sequence[Row], device: torch.device) -> list[np.ndarray]:
    """For each document in `rows`, whose images are decoded, the cross-entropy of each learned token."""
    model, losses = _stock_model(checkpoint, spec).to(device).eval(), []
    unwrapped = model.get_base_model() if hasattr(model, "peft_config") else model
    for document in (document for row in rows for document in _documents(row)):
        ids, targets = torch.tensor(document.input_ids, device=device), document.labels[1:]
        of_images = ImageForward(unwrapped).stock_inputs(document, device) if document.images else {}
        logits = model(input_ids=ids[None], use_cache=False, **of_images).logits[0]
        each = F.cross_entropy(logits[:-1], torch.tensor(targets, device=device), reduction="none")
        losses.append(each.double().cpu().numpy()[targets != IGNORE_INDEX])
    return losses


def _documents(row: Row) -> Iterator[Row]:
    for start, end in itertools.pairwise([*row.starts.tolist(), len(row)]):
        images = tuple(image.moved(-start) for image in row.images if start <= image.start < end)
        yield Row(row.input_ids[start:end], row.labels[start:end], images=images)


def _stock_model(checkpoint: Path, spec: ModelSpec) -> Any:
    """The export, loaded in the usual way. An adapter on a quantized folder is merged, so that it runs in fp32."""
    source, folder = locate(str(checkpoint)), checkpoint.parent / "exported"
    load = spec.model_class.from_pretrained
    base = source.base if source.is_adapter else None
    export(source, spec, folder, merge=bool(base and "quantization_config" in read_config(base)), precision="fp32")
    if not (folder / "adapter_config.json").is_file():
        return load(folder, dtype=torch.float32)
    from peft import PeftConfig, PeftModel

    settings = PeftConfig.from_pretrained(str(folder))
    model = load(settings.base_model_name_or_path, revision=settings.revision, dtype=torch.float32)
    model.resize_token_embeddings(source.notes["vocab_size"], mean_resizing=False)
    return PeftModel.from_pretrained(model, str(folder))
