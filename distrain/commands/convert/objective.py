"""The `objective` section from another trainer's keys. A kind of training that distrain lacks is refused."""

from typing import NoReturn

from distrain.commands.convert.arguments import TRL_DEFAULTS, Arguments, Keys, Name, given
from distrain.errors import UserError
from distrain.recipe.section import Amount, PositiveAmount

_LOSSES = {"sigmoid": "dpo", "sigmoid_norm": "dpo", "ipo": "ipo", "simpo": "simpo", "orpo": "orpo"}
_DISTILLATION = "distillation of another kind (write objective.name=distill, with or without on_policy, by hand)"
# TRL's files name no trainer, so the keys of its other config classes tell, even when they are null.
_OTHER_TRL_CONFIGS = {
    "lmbda teacher_model_name_or_path teacher_server_urls": _DISTILLATION,
    "desirable_weight undesirable_weight": "KTO",
    "num_generations reward_model_path reward_funcs num_ppo_epochs": "reinforcement learning other than GRPO",
    "center_rewards_coefficient step_separator": "a reward model",
}
_OTHER_KINDS = {
    "reward_model process_reward_model num_labels": "a reward model or classifier",
    "kd_trainer": _DISTILLATION,
    "diffusion diffusion_lm": "a diffusion model",
    "qat": "quantization-aware training",
    "export_dir infer_backend": "export or inference",
}


def objective_keys(theirs: Arguments) -> Keys:
    name = _name(theirs)
    if name is None:
        return {}
    if theirs.trainer == "Trainer" and not theirs.spelled("task_type"):  # only TRL has such files
        theirs.is_trl = True
        theirs.defaults |= TRL_DEFAULTS | {"learning_rate": 1e-6}
    keys = {"name": name, "beta": _beta(theirs)}
    losses = [loss.lower() for loss in theirs.take_names("loss_type")]
    weights = dict(zip(losses, theirs.take("loss_weights", list[Amount], [1] * len(losses)), strict=False))
    sft_weight = weights.pop("sft", 0) or theirs.take("pref_ftx", Amount)
    if list(weights.values()) not in ([], [1]) or weights.keys() - _LOSSES.keys() or (losses and not weights):
        loss = f"the loss {' + '.join(losses)}"
        _refuse(theirs, f"{loss} with those weights" if theirs.spelled("loss_weights") else loss)
    if name == "dpo" and weights:
        keys["name"] = name = _LOSSES[next(iter(weights))]
    if name == "simpo":
        keys["gamma"] = theirs.take("simpo_gamma", Amount, 0.5)
        if theirs.trainer != "LLaMA-Factory":  # TRL's SimPO is a loss of its CPOTrainer
            sft_weight = theirs.take("cpo_alpha", Amount, 1.0)
    elif theirs.spelled("cpo_alpha") and theirs.trainer == "Trainer":
        _refuse(theirs, "CPO")
    if name == "dpo" and ("sigmoid_norm" in weights or theirs.take("dpo_norm_loss", bool)):
        keys["length_normalized"] = True
    reference = theirs.take("ref_model", str) if name in ("dpo", "ipo") else None
    return keys | given(sft_weight=sft_weight or None, reference=reference)


def _beta(theirs: Arguments) -> float:
    """Axolotl takes that of its `trl` section first."""
    section = theirs.given.get("trl")
    if not isinstance(section, dict) or not section.get("beta"):
        return theirs.take("beta", PositiveAmount, 0.1)
    theirs.read.add("trl")
    theirs.reasons |= {f"trl.{key}": "distrain has no such setting" for key in section if key != "beta"}
    return section["beta"]


def _name(theirs: Arguments) -> str | None:
    """None for the next-token loss."""
    task = theirs.take("task_type", Name)
    if task not in (None, "sft", "pt", "pretrain", "causal_lm", *_LOSSES.values()):
        _refuse(theirs, f"{theirs.spelled('task_type')[0]} {task!r}")
    for keys, kind in _OTHER_KINDS.items():
        if any(map(theirs.given.get, keys.split())):
            _refuse(theirs, kind)
    if theirs.trainer == "LLaMA-Factory" and theirs.given.get("do_predict") and not theirs.given.get("do_train"):
        _refuse(theirs, "prediction (see `distrain generate --prompts`)")
    if theirs.given.get("finetuning_type") == "oft":
        _refuse(theirs, "OFT")
    if theirs.trainer != "Trainer" or task:
        return task if task in _LOSSES.values() else None
    for keys, kind in _OTHER_TRL_CONFIGS.items():
        if theirs.given.keys() & keys.split():
            _refuse(theirs, kind)
    losses = set(theirs.take_names("loss_type"))
    if "dft" in losses:
        theirs.leave("loss_type", "the recipe has the plain loss; objective.name takes a function of your own")
    if not losses - {"nll", "chunked_nll", "dft"} and not theirs.spelled("beta"):
        return None
    if losses:
        return "dpo"
    name = "orpo" if "padding_value" in theirs.given else "dpo"  # ORPOConfig has no loss_type
    theirs.notes.append(f"objective.name is taken to be {name}, as the file has a beta and names no loss.")
    return name


def _refuse(theirs: Arguments, kind: str) -> NoReturn:
    raise UserError(
        f"{theirs.path} is for {kind}, and distrain trains only sft, pretrain, dpo, ipo, simpo and orpo from such a "
        "file, and grpo from one of TRL's."
    )
