"""The memory planner: estimates one rank's peak under a layout, from a model's shapes."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from distrain.engines import memory
from distrain.engines.layout import Layout
from distrain.engines.memory import FP32_BYTES
from distrain.kernels.base import KernelConfig
from distrain.kernels.context_parallel import exchanged_widths
from distrain.kernels.linear_cross_entropy import BLOCKS_PER_CHUNK, CHUNK_LOGITS
from distrain.models.stats import ModelStats
from distrain.optim.build import STATE_BYTES
from distrain.planner.activations import ActivationMeter, Activations
from distrain.planner.tower import ImageLoad, tower_memory
from distrain.recipe import Recipe
from distrain.recipe.stages import stages_of, total_over
from distrain.runtime.gpus import USUAL_GPU, USUAL_LINK_GBIT
from distrain.runtime.hardware import DTYPES, GIB

BYTES_PER_GIGABIT = 1e9 / 8
EVALUATION_TILE_TOKENS = 16384
USABLE_MEMORY_FRACTION = 0.9  # the rest is for fragmentation and for the estimate's error
# What a process holds besides tensors: the libraries on a CPU; the CUDA context, NCCL and cuBLAS on a GPU.
RUNTIME_BYTES = {"cpu": 0.5 * GIB, "cuda": 1.5 * GIB}

# Activations, beside those that are measured.
_ALIVE_FRACTION = 0.8  # of what a layer would save, the most that exists at once without a gradient
_ATTENTION_COPIES = 4  # of the hidden states and of the queries, without a gradient
_COMPILED_ACTIVATIONS_FRACTION = 0.77  # in half precision, compiled layers save no fp32 values of their norms
_EXPERT_PARALLEL_COPIES = 3  # of the routed tokens, on their way to the experts and back
_INPUTS_ON_DEVICE = 2  # of offloaded layers: the one in use, and the next one on its way
_KL_COPIES = 8  # of a block of logits, in fp32: two distributions, and their gradients
_SOFT_CAP_COPIES = 3  # of a chunk of logits, in fp32
_STOCK_LOSS_EXTRA_BYTES_PER_LOGIT = 10  # the stock head's fp32 cross-entropy, beside the logits and their gradient


@dataclass(frozen=True)
class Machine:
    """The hardware that a run is planned for."""

    device: str  # "cpu" or "cuda"
    ranks: int
    ranks_per_node: int
    memory: float  # one rank's, in bytes
    precision: str  # what `train.precision` resolves to on it
    host_memory: float = math.inf  # one node's, in bytes
    peak_flops: float = USUAL_GPU.tflops * 1e12  # one GPU's
    link: float = USUAL_LINK_GBIT * BYTES_PER_GIGABIT  # the bytes a second that one GPU can send to other nodes

    @property
    def itemsize(self) -> int:
        return memory.itemsize(self.precision)


@dataclass(frozen=True)
class Workload:
    """What the planner needs to know of a run."""

    recipe: Recipe
    stats: ModelStats
    kernels: KernelConfig
    activations: ActivationMeter
    steps: int
    mean_row: float  # in tokens
    row_counts: Mapping[int, int]  # by a row's size: its tokens, with its documents' padding on the padded path
    largest_row: int  # a larger size in `row_counts` stands for this one
    largest_eval_row: int
    teacher: ModelStats | None = None
    images: ImageLoad | None = None

    @property
    def mean_document(self) -> int:
        return round(self.mean_row / (2 if self.recipe.objective.takes_pairs else 1))

    @property
    def mean_batch(self) -> int:
        """The rows of a typical step. Time and traffic go by this, and memory by the largest."""
        steps = max(self.steps, 1)
        return round(total_over(self.recipe.train.global_batch_size, 0, steps) / steps) * self.rows_per_record

    @property
    def largest_batch(self) -> int:
        stages = stages_of(self.recipe.train.global_batch_size)
        return max(rows for step, rows in stages.items() if step <= max(self.steps, 1)) * self.rows_per_record

    @property
    def rows_per_record(self) -> int:
        """A prompt becomes a row for each of its samples."""
        return self.recipe.rollout.samples if self.recipe.objective.takes_prompts else 1

    def with_answers(self, tokens: int, most: int) -> "Workload":
        """Of prompts, once each is followed by so many sampled tokens, up to `most` in all."""
        counts: Counter[int] = Counter()
        for size, count in self.row_counts.items():
            counts[min(size + tokens, most)] += count
        largest_eval_row = self.largest_eval_row and min(self.largest_eval_row + tokens, most)
        sizes = {"mean_row": min(self.mean_row + tokens, most), "largest_eval_row": largest_eval_row}
        return replace(self, row_counts=counts, largest_row=max(counts), **sizes)  # type: ignore[arg-type]

    def up_to(self, size: int) -> "Workload":
        """Of the micro-batches that train on no larger row."""
        return replace(self, largest_row=size, largest_eval_row=0)

    def cut_to(self, size: int) -> "Workload":
        """If all rows were cut to this size."""
        return replace(
            self,
            mean_row=min(self.mean_row, size),
            largest_row=min(self.largest_row, size),
            largest_eval_row=min(self.largest_eval_row, size),
        )

    def sizes_above(self, size: int) -> list[int]:
        """Of the rows, ascending."""
        sizes = {min(each, self.largest_row) for each in self.row_counts}
        return sorted(each for each in sizes if each > size)

    def tokens_per_rank(self, machine: Machine) -> float:
        """In a typical step."""
        return self.mean_batch * self.mean_row / machine.ranks

    def tokens_of_several_rows(self, layout: Layout) -> int:
        """The most that one rank's micro-batch holds, unless it is a single row."""
        most = self.kernels.several_rows_up_to if self.kernels.one_row_per_micro_batch else layout.micro_tokens
        return min(most, layout.micro_tokens)

    def largest_micro_batch(self, layout: Layout) -> int:
        """One rank's tokens. It holds whole rows, and at worst all of a step's are as large as the largest."""
        rows, ranks = self.largest_batch, layout.context_parallel or 1
        several = min(self.tokens_of_several_rows(layout) * ranks, rows * self.largest_row)
        return math.ceil(max(self.largest_row, several) / ranks)

    def checkpoint_bytes(self) -> float:
        return self.stats.all.trainable * (FP32_BYTES + STATE_BYTES[self.recipe.optim.name])


def estimate(work: Workload, layout: Layout, machine: Machine) -> dict[str, float]:
    """Bytes by part, at the peak of one rank's device in the micro-batch that needs most."""
    peaks = [_in_training(each, layout, machine) for each in by_long_rows(work, layout)]
    if work.largest_eval_row > work.largest_row:
        peaks.append(_in_evaluation(work, layout, machine))
    return max(peaks, key=lambda parts: sum(parts.values()))


def by_long_rows(work: Workload, layout: Layout) -> list[Workload]:
    """The workload up to the largest row that runs with the layout's own keys, and with each of its `long_rows`."""
    return [*(work.up_to(rows.above) for rows in layout.long_rows if rows.above < work.largest_row), work]


def evaluation_tile(work: Workload, layout: Layout) -> int | None:
    """`tile_tokens` in passes without gradients. An evaluation row may be longer than any that is trained on."""
    is_open = work.recipe.layout.tile_tokens == "auto" and work.kernels.tileable
    is_needed = work.largest_eval_row > max(work.largest_row, EVALUATION_TILE_TOKENS)
    return layout.any_tile_tokens or (EVALUATION_TILE_TOKENS if is_open and is_needed else None)


def _in_evaluation(work: Workload, layout: Layout, machine: Machine) -> dict[str, float]:
    """On the largest evaluation row. No layer saves anything, and none needs more than it would in training."""
    longest, state = work.up_to(work.largest_eval_row), _state(work, layout, machine)
    tokens = longest.largest_micro_batch(layout)
    layer = _measured(longest, layout, machine, tokens, evaluation_tile(work, layout)).layer_peak
    return {
        "weights": state.weights,
        "gradients": state.gradients,
        "optimizer": state.optimizer,
        "activations": _ALIVE_FRACTION * layer,
        "head": _head(work, layout, machine, tokens),
        **_tower(work, layout, machine, tokens, _ALIVE_FRACTION * layer),
        **({_role(work): _teacher(work.teacher, layout, machine, tokens, layer)} if work.teacher else {}),
        "runtime": RUNTIME_BYTES[machine.device],
    }


def _in_training(work: Workload, layout: Layout, machine: Machine) -> dict[str, float]:
    """In the largest micro-batch."""
    state, tokens = _state(work, layout, machine), work.largest_micro_batch(layout)
    saved, transient, outside = _activations(work, layout.for_row(work.largest_row), machine, tokens)
    saved += _paused_working_weights(work, layout, machine)
    head = _head(work, layout, machine, tokens) + outside
    # The head, the layers' backward and the last reduction follow each other, so each counts for what it adds.
    in_backward = max(0, transient + state.unreduced - head)
    activations = saved + min(transient, in_backward)
    unreduced = max(in_backward - transient, state.unreduced_last - activations - head, 0)
    return {
        "weights": state.weights,
        "gradients": state.gradients + unreduced,
        "optimizer": state.optimizer,
        "activations": activations,
        "head": head,
        **_tower(work, layout.for_row(work.largest_row), machine, tokens, activations + head),
        **({_role(work): _teacher(work.teacher, layout, machine, tokens, activations + head)} if work.teacher else {}),
        "runtime": RUNTIME_BYTES[machine.device],
    }


def _tower(work: Workload, layout: Layout, machine: Machine, tokens: int, of_text: float) -> dict[str, float]:
    """It runs before the decoder layers, so a call of it counts for what it needs beyond `of_text`, their bytes."""
    if work.images is None:
        return {}
    kept, in_a_call = tower_memory(
        work.images, work.stats, tokens, machine.device, machine.itemsize, recomputes=bool(layout.recompute)
    )
    return {"tower": kept + max(0, in_a_call - of_text)}


def _role(work: Workload) -> str:
    return work.recipe.objective.traits.live_model or "reference"


def _teacher(stats: ModelStats, layout: Layout, machine: Machine, tokens: int, students: float) -> float:
    """Its weights, its last hidden states, and the KL divergence of one block of logits.

    Its layers run first, so they count for what they need beyond `students`, the bytes of the student's own pass.
    """
    state = memory.state_memory(layout.for_a_teacher(), stats, "sgd", machine.precision, machine.device, machine.ranks)
    block = min(tokens * stats.vocabulary, CHUNK_LOGITS[machine.device]) / BLOCKS_PER_CHUNK
    in_loss = machine.itemsize * tokens * stats.hidden + _KL_COPIES * FP32_BYTES * block
    in_attention = tokens * _ATTENTION_COPIES * (stats.hidden + stats.attention_width)
    per_layer = stats.rough_activations / (stats.layers or 1)
    in_mlp = min(tokens, layout.any_tile_tokens or tokens) * _ALIVE_FRACTION * per_layer
    return state.weights + max(in_loss, machine.itemsize * max(in_attention, in_mlp) - students)


def _state(work: Workload, layout: Layout, machine: Machine) -> memory.StateMemory:
    optimizer = work.recipe.optim.name
    return memory.state_memory(layout, work.stats, optimizer, machine.precision, machine.device, machine.ranks)


def _measured(work: Workload, layout: Layout, machine: Machine, tokens: int, tile: int | None) -> Activations:
    counts, working = work.stats.all, memory.working_precision(layout, machine.precision, machine.device)
    has_half_norms = memory.shards_weights(layout) or counts.trainable == counts.count  # frozen ones are in fp32
    return work.activations.at(tokens, DTYPES[working if has_half_norms else "fp32"], tile, work.largest_row)


def _paused_working_weights(work: Workload, layout: Layout, machine: Machine) -> float:
    """The ordinary rows' working weights stay in memory while a long row does without them."""
    is_paused = layout.suits_working_weights and not layout.for_row(work.largest_row).suits_working_weights
    trained = work.stats.all.trainable - work.stats.outside_layers.trainable
    return machine.itemsize * trained if is_paused and machine.precision != "fp32" else 0


def _activations(work: Workload, layout: Layout, machine: Machine, tokens: int) -> tuple[float, float, float]:
    """What the layers save for backward, what one adds to that while it runs, and what is saved after the last."""
    stats, itemsize = work.stats, machine.itemsize
    working = memory.working_precision(layout, machine.precision, machine.device)
    found = _measured(work, layout, machine, tokens, layout.tile_tokens)
    fraction = _COMPILED_ACTIVATIONS_FRACTION if layout.compile and machine.precision != "fp32" else 1
    saved, transient = fraction * found.saved, found.transient
    ranks = layout.context_parallel
    exchanged = tokens * itemsize * exchanged_widths(work.kernels, ranks)[1] if ranks else 0
    saved += stats.layers * exchanged
    if layout.recompute and stats.layers:
        inputs = min(stats.layers, _INPUTS_ON_DEVICE) if is_offloading(layout, machine) else stats.layers
        saved, transient = inputs * layer_input_bytes(work, layout, machine), found.layer_peak + exchanged
        saved += found.attention if layout.recompute == "selective" else 0
    if working != machine.precision:  # the matrices' copies, which checkpointing has of one layer at a time
        if layout.recompute and stats.layers:
            transient += itemsize * stats.largest_layer.trainable
        else:
            saved += itemsize * (stats.all.trainable - stats.outside_layers.trainable)
    dequantized = stats.largest_quantized(layout.expert_parallel or 1)
    transient += dequantized * (itemsize + (FP32_BYTES if stats.quantization == "int8" else 0))
    if layout.expert_parallel:
        routed = min(tokens, layout.tile_tokens or tokens) * stats.experts_chosen
        transient += _EXPERT_PARALLEL_COPIES * routed * stats.hidden * itemsize
    return saved, transient, found.outside


def is_offloading(layout: Layout, machine: Machine) -> bool:
    """Whether activations leave the device. A CPU's stay in the same memory."""
    return layout.offload_activations and machine.device != "cpu"


def layer_input_bytes(work: Workload, layout: Layout, machine: Machine) -> int:
    """The residual stream is in fp32 unless the run is in bf16."""
    itemsize = machine.itemsize if machine.precision == "bf16" else FP32_BYTES
    return work.largest_micro_batch(layout) * work.stats.hidden * itemsize


def _head(work: Workload, layout: Layout, machine: Machine, tokens: int) -> float:
    stats = work.stats
    logits, weights = tokens * stats.vocabulary, stats.vocabulary * stats.hidden
    if not work.kernels.has("head"):
        return logits * (2 * machine.itemsize + _STOCK_LOSS_EXTRA_BYTES_PER_LOGIT + FP32_BYTES * stats.mtp_layers)
    per_logit: float = FP32_BYTES
    if not layout.compile:
        per_logit *= 1 if work.kernels.setting("head").is_none else 1 + _SOFT_CAP_COPIES
        if machine.precision != "fp32":  # the chunk is widened a block at a time
            per_logit = machine.itemsize + (per_logit + FP32_BYTES) / BLOCKS_PER_CHUNK
    chunk = min(logits, CHUNK_LOGITS[machine.device]) * per_logit
    return chunk + weights * memory.head_bytes_per_weight(layout, stats, machine.precision, machine.device)


def fits(work: Workload, layout: Layout, machine: Machine) -> bool:
    state, limit = _state(work, layout, machine), USABLE_MEMORY_FRACTION * machine.memory
    could_fit = state.weights + state.gradients + state.optimizer <= limit  # else no activations need be measured
    return could_fit and sum(estimate(work, layout, machine).values()) <= limit
