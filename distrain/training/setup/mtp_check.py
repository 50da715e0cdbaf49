"""Refuses MTP layers that stock transformers would run otherwise than distrain trains them."""

import torch
from transformers.modeling_layers import MtpModel

from distrain.data.micro_batch import collate
from distrain.kernels.base import KernelConfig, Unsupported, reason_of
from distrain.kernels.checks.trial import KernelTrial
from distrain.kernels.forward import ModelForward
from distrain.models.dummy import build_dummy_model
from distrain.models.lazy_model import LazyModel
from distrain.models.mtp_forward import MtpForward
from distrain.modules.mtp import mtp_layers, unsupported

_TOLERANCE = 1e-3  # of a token's logits in fp32, relative to their norm


def check_mtp_layers(lazy_model: LazyModel, trial: KernelTrial) -> None:
    try:
        _compare_one_draft(lazy_model, trial)
    except Exception as error:  # an architecture's layers may fail in any way on what they were not made for
        raise unsupported(lazy_model.model_class, reason_of(error)) from error


@torch.no_grad()
def _compare_one_draft(lazy_model: LazyModel, trial: KernelTrial) -> None:
    """The first layer's logits at a row's last learned position, on a dummy model."""
    model = build_dummy_model(lazy_model.model_class, lazy_model.config, trial.device, with_mtp=True)
    if not mtp_layers(model) or getattr(model, "_keys_shared_with_mtp", None):
        raise Unsupported("it has them in a form of its own")
    forward = ModelForward(model, KernelConfig(), torch.float32, trial.max_length)
    batch = collate(trial.rows[:1], packed=False, device=trial.device)
    ours = MtpForward(forward)
    with ours.recording():
        hidden_BLD = forward(batch, output_hidden_states=True).hidden_states[-1]
    found_V = model.get_output_embeddings()(next(ours.by_depth(batch))[1][-1])
    with torch.device("meta"):
        stock = MtpModel(model, 1).eval()
    stock.layers[0].load_state_dict(mtp_layers(model)[0].state_dict(), assign=True)
    ids_BL, positions_BL = batch.input_ids_BL[:, 1:-1], batch.position_ids_BL[:, 1:-1]
    _, drafted_BLV, _ = stock(ids_BL, hidden_BLD[:, :-2], None, positions_BL, mtp_cache=None)
    if not (found_V - drafted_BLV[0, 0]).norm() <= _TOLERANCE * found_V.norm():
        raise Unsupported("transformers computes other logits from them")
