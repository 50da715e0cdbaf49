"""How the sampler divides the memory that training leaves free between steps."""

from dataclasses import dataclass

from distrain.engines.memory import FP32_BYTES
from distrain.models.stats import ModelStats
from distrain.rollouts.batched import PREFILL_TOKENS
from distrain.rollouts.caches import CacheSize

_MOST_ROWS = {"cpu": 128, "cuda": 1024}  # in a batch; more would be no faster
_MOST_FOR_WEIGHTS = 0.6  # of the free memory
_LOGIT_COPIES = 6  # of a row's logits in fp32, while a token is drawn with top-p


@dataclass(frozen=True)
class SamplingMemory:
    """One rank's plan for a call of the sampler. It depends on no moment's free memory, so a resume batches alike."""

    stats: ModelStats
    cache: CacheSize
    device: str
    itemsize: int  # of the compute dtype
    free: float  # bytes, beside the model and the training state
    is_sharded: bool = False
    lacks_working_weights: bool = False  # whether the trained matrices are in fp32 alone, in a half-precision run

    @property
    def gathers(self) -> bool:
        """Whether whole weights are at hand for all of a call. If not, each token gathers each layer."""
        return self._gathered <= _MOST_FOR_WEIGHTS * self.free

    @property
    def copies(self) -> bool:
        """Whether there is room for matrices that are ready to multiply: dequantized, cast, or laid out for a CPU."""
        return self._gathered + self._copied <= _MOST_FOR_WEIGHTS * self.free

    def most_rows(self, tokens: int) -> int:
        """In a batch whose longest row may reach so many tokens. One row is always tried."""
        rows = (self.free - self._beside_rows(tokens)) // self._row(tokens)
        return int(min(max(rows, 1), _MOST_ROWS[self.device]))

    def peak(self, rows: int, tokens: int) -> float:
        """The bytes that a call takes, for this rank's samples of up to so many tokens with their prompts."""
        return self._beside_rows(tokens) + min(rows, self.most_rows(tokens)) * self._row(tokens)

    @property
    def _gathered(self) -> float:
        return self.stats.all.stored_bytes(self.itemsize, self.itemsize) if self.is_sharded else 0

    @property
    def _copied(self) -> float:
        counts = self.stats.all
        on_a_gpu = counts.quantized + (counts.trainable if self.lacks_working_weights else 0)
        return self.itemsize * (counts.count if self.device == "cpu" else on_a_gpu)

    def _beside_rows(self, tokens: int) -> float:
        """The weights, and one prefill: a layer's activations, and its cache before that joins the batch's."""
        weights = (self._gathered if self.gathers else 0) + (self._copied if self.copies else 0)
        prefilled = max(tokens, PREFILL_TOKENS[self.device])
        layer = self.itemsize * prefilled * self.stats.rough_activations / (self.stats.layers or 1)
        return weights + layer + prefilled / tokens * self.cache.bytes_of_row(tokens, self.itemsize)

    def _row(self, tokens: int) -> float:
        """While rows join, one layer's cache exists twice."""
        cache = self.cache.bytes_of_row(tokens, self.itemsize) * (1 + 1 / (self.stats.layers or 1))
        return cache + _LOGIT_COPIES * FP32_BYTES * self.stats.vocabulary
