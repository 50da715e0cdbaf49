"""LoRA on a vision-language model, with chats about images.

    python recipes/samples/lora_images/draw.py
    accelerate launch -m distrain recipes/lora_images.py

That teaches a small model to name the shapes in drawn pictures. For your own task, change the model and the two files,
and remove `processor_kwargs`.
"""

from pathlib import Path

from distrain import DataConfig, LogConfig, LoraConfig, ModelConfig, OptimConfig, Recipe, TrainConfig

samples = Path(__file__).parent / "samples" / "lora_images"

recipe = Recipe(
    output_dir="runs/lora_images",
    model=ModelConfig(
        path="HuggingFaceTB/SmolVLM-256M-Instruct",
        lora=LoraConfig(rank=16, alpha=32),
        train_vision="projector",  # false: only the language model gets adapters; true: the vision tower too
    ),
    data=DataConfig(
        # {"messages": [{"role": "user", "content": "<image>..."}, ...], "images": ["pictures/1.png"]}
        train=samples / "train.jsonl",  # an image's path starts at this file's folder
        eval_rows=32,
        # One small tile of 16 tokens for each image, which suits a CPU. The model's own settings make up to 17 tiles
        # of 64 tokens. With any model, max_pixels scales large images down.
        processor_kwargs={"do_image_splitting": False, "size": {"longest_edge": 256}}
        | {"max_image_size": {"longest_edge": 256}, "image_seq_len": 16},
    ),
    train=TrainConfig(global_batch_size=8, epochs=1, eval_every=20),
    optim=OptimConfig(lr=1e-3, warmup_steps=5),
    log=LogConfig(
        samples=[{"prompt": "Name the left shape, then the right one.", "image": str(samples / "pictures/test-0.png")}],
        sample_tokens=12,
    ),
)
