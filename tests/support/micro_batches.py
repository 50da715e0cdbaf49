"""Single micro-batches through the GPU's kernels, without an engine."""

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from distrain.data.micro_batch import collate
from distrain.data.row import Row
from distrain.models.language_model import LanguageModel
from distrain.models.lora import Adapter
from distrain.models.lora_targets import peft_settings
from distrain.objectives.causal_lm import CausalLM
from distrain.objectives.moe_balance import Balancing
from distrain.recipe import LoraConfig, ObjectiveConfig
from tests.support import fake, tiny


def batch_of(lengths, device="cpu"):
    return collate([Row(np.full(n, 5), np.full(n, 5)) for n in lengths], packed=True, device=torch.device(device))


def objective_of(kind, device="cpu", lora=None):
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**tiny.config_keys(kind)))
    if lora is not None:
        Adapter(model, peft_settings(model, LoraConfig(**lora), []))
    kernels = fake.gpu_kernels("moe" in kind or kind in ("deepseek_v3", "gpt_oss"))
    language_model = LanguageModel(model, kernels, torch.bfloat16, 256)
    return CausalLM(language_model, Balancing("loss", 0.01, 0.0, 0.001), ObjectiveConfig()).train()
