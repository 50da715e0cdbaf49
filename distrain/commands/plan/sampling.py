"""What sampling adds to each step of a run with rollouts: its KV cache and other memory, and its time."""

import math
from dataclasses import dataclass
from typing import Any

from transformers import DynamicCache

from distrain.planner.sampling import beside_training
from distrain.rollouts.caches import CacheSize
from distrain.rollouts.memory import SamplingMemory
from distrain.runtime.gpus import Gpu
from distrain.runtime.hardware import GIB
from distrain.training.setup import Job, Plan

# Assumptions, none of which has been measured on a GPU.
_BANDWIDTH_USED = 0.6  # of the card's memory, while it decodes
_HOST_SECONDS_PER_LAYER = 5e-4  # to launch its kernels for one token
_PREFILL_MFU = 0.4


@dataclass(frozen=True)
class SamplingForecast:
    """One rank's sampling in a step, if every sample takes all of `rollout.max_new_tokens`."""

    job: Job
    plan: Plan
    memory: SamplingMemory

    @classmethod
    def of(cls, job: Job, plan: Plan) -> "SamplingForecast | None":
        if not job.recipe.objective.takes_prompts or job.recipe.rollout.server:
            return None
        cache, teacher = cache_size(job.lazy_model.config), job.teacher.stats if job.teacher else None
        return cls(
            job, plan, beside_training(job.stats, cache, plan.layout, job.machine, job.recipe.optim.name, teacher)
        )

    @property
    def _samples(self) -> int:
        return math.ceil(self.plan.workload.largest_batch / self.job.machine.ranks)

    @property
    def _at_once(self) -> int:
        return min(self._samples, self.memory.most_rows(self.plan.workload.largest_row))

    def facts(self) -> dict[str, Any]:
        cache = self._at_once * self.memory.cache.bytes_of_row(self.plan.workload.largest_row, self.memory.itemsize)
        return {"kv_cache_gib": cache / GIB, "samples_per_rank": self._samples, "samples_at_once": self._at_once}

    def parts(self) -> dict[str, float]:
        """Sampling uses the memory that training's passes have freed, so it counts for what it needs beyond that."""
        freed = self.plan.memory["activations"] + self.plan.memory["head"]
        return {"kv cache": max(0, self.memory.peak(self._samples, self.plan.workload.largest_row) - freed)}

    def notes(self) -> list[str]:
        if self.memory.gathers:
            return []
        return ["the whole weights do not fit one rank, so sampling gathers each layer for each token, which is slow"]

    def seconds(self, card: Gpu) -> float:
        """Each token reads the weights and the cache once, unless the host takes longer to launch that work."""
        job, work, itemsize = self.job, self.plan.workload, self.memory.itemsize
        new_tokens = min(job.recipe.rollout.max_new_tokens, work.largest_row)
        prompt = max(1, round(work.mean_row) - new_tokens)
        weights = itemsize * min(job.stats.all.count, job.stats.active * self._at_once)
        cache = self._at_once * self.memory.cache.bytes_of_row(prompt + new_tokens // 2, itemsize)
        reading = (weights + cache) / (_BANDWIDTH_USED * card.gb_per_second * 1e9)
        gathering = 0 if self.memory.gathers else itemsize * job.stats.all.count / job.machine.link
        token = max(reading, _HOST_SECONDS_PER_LAYER * job.stats.layers, gathering)
        prefill = self._samples / job.recipe.rollout.samples * prompt * job.stats.forward_flops_per_token(prompt)
        batches = math.ceil(self._samples / self._at_once)
        return batches * new_tokens * token + prefill / (_PREFILL_MFU * job.machine.peak_flops)


def cache_size(config: Any) -> CacheSize:
    """From the config, as the sampler's own measurement would run the whole model. Recurrent state is left out."""
    text = config.get_text_config()
    attending = [layer for layer in DynamicCache(config=text).layers if hasattr(layer, "keys")]
    return CacheSize(tuple((_numbers_per_token(text), getattr(layer, "sliding_window", None)) for layer in attending))


def _numbers_per_token(text: Any) -> int:
    """In one layer's keys and values."""
    heads = getattr(text, "num_attention_heads", None) or 1
    if getattr(text, "kv_lora_rank", None):
        return text.kv_lora_rank + text.qk_rope_head_dim
    width = getattr(text, "head_dim", None) or text.hidden_size // heads
    return 2 * (getattr(text, "num_key_value_heads", None) or heads) * width
