"""The `objective` and `rollout` sections from TRL's GRPOConfig."""

from distrain.commands.convert.arguments import Arguments, Keys, Name, given
from distrain.errors import UserError
from distrain.recipe.section import Amount, PositiveAmount, PositiveCount

# With one update for each batch of samples no ratio is clipped, so these losses differ only in their divisor.
_AVERAGES = {"dapo": "tokens", "cispo": "tokens", "bnpo": "tokens", "grpo": "samples", "dr_grpo": "constant"}
_GRPO_KEYS = ("num_generations", "scale_rewards", "importance_sampling_level", "reward_funcs")
_KEYS_OF_OTHER_METHODS = ("normalize_advantages", "reward_clip_range", "missing_eos_penalty", "num_ppo_epochs")
_DEFAULTS: Keys = {"learning_rate": 1e-6, "logging_steps": 10, "bf16": "auto", "max_completion_length": 512}


def is_grpo(theirs: Arguments) -> bool:
    keys = theirs.given.keys()
    return theirs.trainer == "Trainer" and bool(keys & _GRPO_KEYS) and keys.isdisjoint(_KEYS_OF_OTHER_METHODS)


def grpo_keys(theirs: Arguments) -> Keys:
    """The two sections, by name."""
    theirs.is_trl, theirs.defaults = True, dict(_DEFAULTS)
    loss = theirs.take("loss_type", Name, "dapo")
    if loss not in _AVERAGES:
        raise UserError(f"{theirs.path} is for the loss {loss}, and distrain's grpo has {', '.join(_AVERAGES)}.")
    if loss == "bnpo":
        theirs.notes.append("bnpo divides by a micro-batch's tokens; the recipe divides by the step's, as dapo does.")
    scale = theirs.take("scale_rewards", bool | Name, True)
    if scale == "batch":
        theirs.leave("scale_rewards", "rewards are scaled within each group, or not at all")
    objective = {
        "name": "grpo",
        **_rewards(theirs),
        "average": _AVERAGES[loss],
        "scale_rewards": scale not in (False, "none"),
    }
    if beta := theirs.take("beta", Amount):
        objective["beta"] = beta
    if beta and theirs.given.get("use_bias_correction_kl") is False:
        theirs.reasons["use_bias_correction_kl"] = "the KL term always has it"
    rollout = {
        "samples": theirs.take("num_generations", PositiveCount, 8),
        "max_new_tokens": theirs.take("max_completion_length", PositiveCount),
        "temperature": theirs.take("temperature", PositiveAmount, 1.0),
    }
    if iterations := theirs.take("max_tool_calling_iterations", PositiveCount):
        rollout["max_turns"] = iterations + 1
        theirs.notes.append("Fill in rollout.tools: the file does not name them.")
    if theirs.given.get("use_vllm"):
        theirs.notes.append("The training ranks sample. For vLLM, start a server and set rollout.server.")
    return {"objective": objective, "rollout": rollout}


def _rewards(theirs: Arguments) -> Keys:
    """TRL's script takes the name of one of its own functions, or an import path."""
    names = [name if "." in name else f"trl.rewards.{name}" for name in theirs.take_names("reward_funcs")]
    weights = theirs.take("reward_weights", list[float])
    rewards = [":".join(name.rsplit(".", 1)) for name in names]
    if not rewards or len(rewards) != len(weights or rewards):
        file = theirs.fill_in("objective.rewards", "./path/to/rewards.py", "the file does not name the functions")
        rewards = [f"{file}:reward_{number}" for number in range(1, len(weights or [1]) + 1)]
    return given(rewards=rewards, reward_weights=weights)


def prompt_keys(theirs: Arguments) -> Keys:
    """For the `data` section. TRL puts no chat template around a prompt of text."""
    shuffle = None if theirs.take("shuffle_dataset", bool, True) else False
    return given(prompt_style="plain", shuffle=shuffle)


def prompts_per_step(theirs: Arguments, samples_per_step: int, samples: int) -> int:
    """TRL's batch counts samples."""
    prompts = max(1, samples_per_step // samples)
    theirs.notes.append(f"Here it counts prompts: {prompts}, with {samples} samples of each.")
    per_generation = theirs.take("steps_per_generation", PositiveCount)
    if per_generation not in (None, theirs.take("gradient_accumulation_steps", PositiveCount, 1)):
        theirs.leave("steps_per_generation")
    if theirs.take("generation_batch_size", PositiveCount) not in (None, samples_per_step):
        theirs.leave("generation_batch_size")
    return prompts
