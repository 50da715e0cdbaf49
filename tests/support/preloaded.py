"""What the fork server imports once, so that a rank starts in a fraction of a second."""

import gc
import importlib

import torch

MODULES = [
    *(
        "distrain.training.trainer",
        "distrain.cli.rank",
        "distrain.engines.ddp",
        "distrain.engines.fsdp",
        "distrain.engines.deepspeed.zero3",
    ),
    *("distrain.models.lora", "accelerate", "torch._dynamo", "transformers.conversion_mapping", "pytest", "s3fs"),
    *(f"transformers.models.{name}.modeling_{name}" for name in ("llama", "qwen2_moe", "qwen3_moe", "deepseek_v3")),
]
# These would start a real GPU's CUDA, which does not survive a fork.
if not (torch.backends.cuda.is_built() and torch.cuda.device_count()):
    MODULES += ["bitsandbytes", "deepspeed", "deepspeed.runtime.zero.stage3", "setuptools"]
for name in MODULES:
    importlib.import_module(name)
importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")  # a second's work
gc.freeze()
