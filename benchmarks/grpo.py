"""What the `grpo` jobs have of their own: prompts, a reward, and TRL's trainer."""

from pathlib import Path
from typing import Any

SMOL_INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_SHAPE = {
    **{"model_type": "llama", "vocab_size": 49152, "hidden_size": 576, "num_hidden_layers": 30},
    **{"intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True},
}
STEPS, SAMPLES = 3, 8
# Twice the pages that a step's samples need. Left to itself, the cache would take half of all memory.
CONTINUOUS_BATCHING = {
    "use_transformers_continuous_batching": True,
    "transformers_continuous_batching_config": {"num_blocks": 32, "max_batch_tokens": 1024},
}


def variety(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """The share of a sample's tokens that are distinct. No group ties on it, so distrain skips no backward pass."""
    return [len(set(ids)) / len(ids) + sum(ids) % 100 / 1e4 for ids in completion_ids]


def save_word_tokenizer(vocabulary: int, folder: Path) -> None:
    """For a random model. Each id is a word, so a prompt of random ids can be written as text."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = ["<pad>", "<s>", "</s>", *map(str, range(3, vocabulary))]
    backend = Tokenizer(models.WordLevel({word: id_ for id_, word in enumerate(words)}, "<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="</s>").save_pretrained(folder)


def recipe_keys(new_tokens: int) -> dict[str, Any]:
    return {
        "objective": {"name": "grpo", "rewards": [variety]},
        "rollout": {"samples": SAMPLES, "max_new_tokens": new_tokens},
    }


def trl_trainer(
    folder: str, new_tokens: int, rows: list[Any], arguments: dict[str, Any], setting: dict[str, Any], **common: Any
) -> Any:
    """It samples all of a step's rows in one batch, whatever the size of its micro-batches."""
    import datasets
    import transformers
    import trl

    samples = len(rows) // STEPS * SAMPLES
    micro_batch_size = min(setting["samples_at_once"], samples)
    config = trl.GRPOConfig(
        **arguments
        | {"per_device_train_batch_size": micro_batch_size, "gradient_accumulation_steps": samples // micro_batch_size},
        num_generations=SAMPLES,
        max_completion_length=new_tokens,
        shuffle_dataset=False,
        **setting.get("config", {}),
    )
    tokenizer, dataset = transformers.AutoTokenizer.from_pretrained(folder), datasets.Dataset.from_list(rows)
    return trl.GRPOTrainer(
        args=config, reward_funcs=variety, train_dataset=dataset, processing_class=tokenizer, **common
    )
