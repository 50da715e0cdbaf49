"""Refuses a model that would not learn what the recipe says, by running it with random weights."""

import numpy as np
import torch

from distrain.data.row import Row
from distrain.errors import UserError
from distrain.kernels.base import KernelConfig, reason_of
from distrain.kernels.checks.image_trial import ImageTrial
from distrain.kernels.checks.trial import KernelTrial
from distrain.objectives.causal_lm import has_loss_of_its_own
from distrain.training.setup.mtp_check import check_mtp_layers
from distrain.training.setup.preparing import Job

_ROUNDING = 1e-3  # of a token's logits in fp32, relative to their norm
_SWITCHES_TO_CAUSAL = {"is_decoder": True, "causal": True, "is_causal": True, "use_bidirectional_attention": False}


def check_model(job: Job, trial: KernelTrial) -> None:
    """A run that has begun keeps the model that it began with."""
    if job.checkpoint:
        return
    _require_causal_logits(job, trial)
    if trial.images:
        _require_to_run_on_images(job, trial.images)
    if job.recipe.objective.mtp_weight and job.trains:
        check_mtp_layers(job.lazy_model, trial)
    is_loss_chosen = job.recipe.moe.balance != "auto" or not job.recipe.objective.is_default
    if job.runs_own_code and not is_loss_chosen and has_loss_of_its_own(trial.model, trial.device):
        other = job.balancing.method
        raise UserError(
            f"{job.lazy_model.model_class.__name__} returns a loss of its own, which is not the plain cross-entropy. "
            f"Set moe.balance=model to train on it, or moe.balance={other} to train on the cross-entropy."
        )


def _require_causal_logits(job: Job, trial: KernelTrial) -> None:
    name, row = job.lazy_model.model_class.__name__, trial.rows[0]
    kept, vocabulary = len(row) // 2, trial.model.get_input_embeddings().weight.shape[0]
    other_ids = np.concatenate([row.input_ids[:kept], (row.input_ids[kept:] + 1) % vocabulary])
    try:
        outputs = [trial.run([each], KernelConfig())[0] for each in (row, Row(other_ids, other_ids))]
    except Exception:  # the first step shows the error with the real weights, and with its traceback
        return
    first_BLV, second_BLV = (getattr(output, "logits", torch.empty(0)).float() for output in outputs)
    if job.runs_own_code and (first_BLV.ndim != 3 or first_BLV.shape[-1] < job.lazy_model.architecture.vocabulary):
        raise UserError(
            f"model.model_class: {name} does not return logits over the vocabulary for each token. "
            "Name a class with a language model's head, such as a subclass of LlamaForCausalLM."
        )
    moved = (second_BLV - first_BLV)[0, :kept].norm(dim=-1) / first_BLV[0, :kept].norm(dim=-1)
    if moved.median() > _ROUNDING:  # not the largest: rounding can tip one token's choice of expert
        raise UserError(f"{name} is not causal: it sees the tokens that it is to predict. {_way_to_causal(job)}.")


def _require_to_run_on_images(job: Job, images: ImageTrial) -> None:
    try:
        images.require_stock_model_to_run()
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"distrain cannot train {job.lazy_model.model_class.__name__} on images: {reason_of(error).rstrip('.')}. "
            "Check that the processor is the model's own, or choose another model."
        ) from error


def _way_to_causal(job: Job) -> str:
    config = job.lazy_model.config.get_text_config()
    for key, causal in _SWITCHES_TO_CAUSAL.items():
        if getattr(config, key, None) is (not causal):
            return f"To train it as a decoder, set model.config_overrides.{key}={str(causal).lower()}"
    return "Choose a decoder, such as llama"
