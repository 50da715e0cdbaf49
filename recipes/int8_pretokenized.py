"""int8 training without LoRA, on rows that are already tokenized and padded.

    accelerate launch -m distrain recipes/int8_pretokenized.py

That tunes a small model on a model-written sample. It is meant for Qwen/Qwen3-0.6B. Token ids belong to one
tokenizer, so make the rows for that model first:

    python recipes/samples/int8_pretokenized/tokenize.py Qwen/Qwen3-0.6B qwen3_rows
    accelerate launch -m distrain recipes/int8_pretokenized.py model.path=Qwen/Qwen3-0.6B data.train=qwen3_rows
"""

from pathlib import Path

from distrain import DataConfig, ModelConfig, OptimConfig, Recipe, TrainConfig

recipe = Recipe(
    output_dir="runs/int8_pretokenized",
    # int8 weights cannot train. The embeddings, the head and the norms do, and the run says what share that is.
    model=ModelConfig(path="HuggingFaceTB/SmolLM2-135M", quantize="int8"),
    data=DataConfig(
        # A save_to_disk folder of input_ids, attention_mask and labels. The mask says what is padding.
        train=Path(__file__).parent / "samples" / "int8_pretokenized" / "rows",
        eval_rows=4,
    ),
    train=TrainConfig(global_batch_size=4, epochs=2),
    optim=OptimConfig(name="adamw_8bit", lr=1e-4),
)
