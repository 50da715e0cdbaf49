"""LoRA in fp16 on a mixture-of-experts model with latent attention, from input/output pairs.

    accelerate launch -m distrain recipes/lora_moe.py

That tunes a small dense model on a model-written sample; on a CPU, add train.precision=auto, as most emulate fp16
slowly. It is meant for deepseek-ai/DeepSeek-V2-Lite, which runs on the class in transformers and needs no remote code:

    accelerate launch -m distrain recipes/lora_moe.py model.path=deepseek-ai/DeepSeek-V2-Lite data.train=my/pairs.json
"""

from pathlib import Path

from distrain import CheckpointConfig, DataConfig, LoraConfig, ModelConfig, OptimConfig, Recipe, TrainConfig

recipe = Recipe(
    output_dir="runs/lora_moe",
    model=ModelConfig(
        path="HuggingFaceTB/SmolLM2-135M",
        # On DeepSeek-V2-Lite the default targets are q_proj, kv_a_proj_with_mqa, kv_b_proj and o_proj, and the dense
        # and shared experts' gate_proj, up_proj and down_proj; `targets=[...]` narrows them. Routers are never
        # adapted, and routed experts only with `experts=True`.
        lora=LoraConfig(rank=8, alpha=32),
    ),
    data=DataConfig(
        train=Path(__file__).parent / "samples" / "lora_moe" / "pairs.json",  # [{"input": ..., "output": ...}, ...]
        prompt_format="User: {input}\n\nAssistant:",
        max_length=512,
        eval_rows=2,
    ),
    # In fp16 the loss is scaled, and a step that overflows is done again at a lower scale.
    train=TrainConfig(global_batch_size=4, epochs=1, precision="fp16"),
    optim=OptimConfig(lr=2e-4),
    checkpoint=CheckpointConfig(every=100),  # each holds the adapters and their optimizer state, and no base weight
)
