"""Reinforcement learning with GRPO and LoRA: the model answers sums, and a function checks each answer.

    accelerate launch -m distrain recipes/grpo.py

That takes a few minutes on a CPU. For GSM8K, whose rows have a `question` and an `answer`:

    accelerate launch -m distrain recipes/grpo.py data.train=gsm8k/train.jsonl rollout.max_new_tokens=512 \\
        model.path=Qwen/Qwen2.5-1.5B-Instruct train.global_batch_size=32 train.steps=200 optim.lr=1e-5
"""

from distrain import (
    DataConfig,
    LoraConfig,
    ModelConfig,
    ObjectiveConfig,
    OptimConfig,
    Recipe,
    RolloutConfig,
    TrainConfig,
)
from distrain.rewards import final_number

# A row is a prompt. Its other columns, here `answer`, go to the reward functions.
rows = [
    {
        "prompt": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"What is {a} + {b}?"}],
        "answer": a + b,
    }
    for a in range(10, 90)
    for b in range(2, 10)
]


def brief(completion_ids, **other_arguments):
    """A reward function gets lists with an entry for each sample, as in TRL, and returns a number for each."""
    return [1 / len(ids) for ids in completion_ids]


recipe = Recipe(
    output_dir="runs/grpo",
    model=ModelConfig(path="HuggingFaceTB/SmolLM2-135M-Instruct", lora=LoraConfig(rank=16, alpha=32)),
    data=DataConfig(train=rows, eval_rows=100),  # each held-out prompt is answered greedily, for eval_reward
    # A sample is pushed up or down by how its reward compares with the others of its prompt. beta=0.01 would also keep
    # the model near where it started; with LoRA that takes no second copy of it.
    objective=ObjectiveConfig(name="grpo", rewards=[final_number, brief], reward_weights=[1, 0.2]),
    rollout=RolloutConfig(samples=8, max_new_tokens=16, temperature=1.0),
    train=TrainConfig(global_batch_size=4, steps=40, eval_at_start=True),  # 4 prompts, so 32 samples, a step
    optim=OptimConfig(lr=2e-4, warmup_steps=2),  # high, for so short a run; the default with LoRA is 1e-5
)
