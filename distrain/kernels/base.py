"""What a kernel is, and which kernels a run uses."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

Part = Literal[
    "images",
    "batches",
    "prefixes",
    "attention",
    "recurrent",
    "experts",
    "head",
    "matmuls",
    "weights",
    "allocator",
    "compile",
]
# A convolution's or a recurrence's state; positions that the module counts itself; attention that needs a real mask.
PerDocumentReason = Literal["state", "positions", "own attention"]


class Unsupported(Exception):
    """Raised by a kernel's check: the model needs something that the kernel lacks, or the results differ."""


def reason_of(error: Exception) -> str:
    """Why a check failed, in one line."""
    reason = str(error) if isinstance(error, Unsupported) else f"{type(error).__name__}: {error}"
    return reason.splitlines()[0][:200]


@dataclass(frozen=True)
class Packing:
    """What sequence packing needs of an architecture."""

    per_document: Mapping[str, PerDocumentReason] = field(default_factory=dict)  # by the name of a module's class
    attention_calls: frozenset[Any] = frozenset()  # an `AttentionCall` for each kind of layer

    def labels(self) -> dict[str, str]:
        """Of the portable code, for `setup.kernels`."""
        in_groups, reasons = "stock, on documents of similar length", self.per_document.values()
        attention = {
            "in blocks of queries" if call.has_sinks or call.softcap else "SDPA, a document at a time"
            for call in self.attention_calls
        } | ({in_groups} if "own attention" in reasons else set())
        recurrent = {"recurrent": in_groups} if "state" in reasons else {}
        return {"attention": "; ".join(sorted(attention)) or "none"} | recurrent


@dataclass(frozen=True)
class Kernel:
    """A faster way to run one part of a model. `registry.KERNELS` lists them all."""

    name: str  # as in "running without NAME"
    part: Part
    is_available: Callable[[Any, "KernelConfig"], object]  # given a `KernelTrial` and the kernels chosen so far
    check: Callable[[Any, "KernelConfig"], None]  # given the trial and those kernels with this one; raises if it fails
    apply: Callable[[Any, Any], None]  # given a `ModelForward` and the setting
    setting: Callable[[Any, "KernelConfig"], Any] = lambda *_: None  # given the same as `is_available`
    label: str | None = None  # for its part in `setup.kernels` in status.json
    limit: Callable[[Any], str | None] = lambda _: None  # given the setting, the layers that must do without it
    switch: str | None = None  # its own key in `layout.kernels`; its part's turns it off too

    def is_among(self, keys: Collection[str]) -> bool:
        return self.part in keys or self.switch in keys


@dataclass(frozen=True)
class KernelConfig:
    """The kernels that a run uses, and why it does without the others. Empty, it means the stock model."""

    enabled: Mapping[Kernel, Any] = field(default_factory=dict)  # with their settings; a part's last one wins
    refused: Mapping[str, str] = field(default_factory=dict)  # reasons, by name
    one_row_per_micro_batch: bool = False
    has_images: bool = False  # whether the run has any
    several_rows_up_to: int = 1  # tokens: so small a micro-batch may hold several rows all the same
    tileable: frozenset[str] = frozenset()  # the classes of the modules that `layout.tile_tokens` applies to

    def with_kernel(self, kernel: Kernel, setting: Any = None) -> Self:
        return replace(self, enabled={**self.enabled, kernel: setting})

    def without(self, name: str, reason: str) -> Self:
        return replace(self, refused={**self.refused, name: reason})

    def without_last(self) -> Self:
        return replace(self, enabled=dict(list(self.enabled.items())[:-1]))

    def has(self, part: Part) -> bool:
        return any(kernel.part == part for kernel in self.enabled)

    def setting(self, part: Part) -> Any:
        return {kernel.part: setting for kernel, setting in self.enabled.items()}.get(part)

    @property
    def packed(self) -> bool:
        """Whether micro-batches use sequence packing, or else padding."""
        return self.has("batches")

    @property
    def packing(self) -> Packing:
        return self.setting("batches") or Packing()

    @property
    def needs_whole_documents(self) -> bool:
        """Whether modules other than the packed attention mix or count tokens, as recurrent layers do."""
        return bool(self.packing.per_document)

    @property
    def notes(self) -> list[str]:
        limits = {kernel.name: limit for kernel, setting in self.enabled.items() if (limit := kernel.limit(setting))}
        return [f"running without {name}: {reason}" for name, reason in {**limits, **self.refused}.items()]

    def describe(self, has_experts: bool) -> dict[str, str]:
        stock = {"batches": "padded", "attention": "stock", "experts": "stock", "head": "stock"}
        stock |= self.packing.labels() if self.packed else {}
        labels = stock | {str(k.part): k.label for k in self.enabled if k.label and k.part != "compile"}
        return {part: label for part, label in labels.items() if has_experts or part != "experts"}

    def common_to_all(self, gather: Callable[[Any], Sequence[Any]]) -> Self:
        """The kernels that passed on every rank. `gather` returns every rank's value."""
        own = ({kernel.name for kernel in self.enabled}, dict(self.refused), self.one_row_per_micro_batch)
        names, refused, one_row = zip(*gather(own), strict=True)
        common = set.intersection(*names)
        reasons = dict.fromkeys(sorted(set.union(*names) - common), "another rank cannot use it")
        return replace(
            self,
            enabled={kernel: setting for kernel, setting in self.enabled.items() if kernel.name in common},
            refused=reasons | {name: reason for of_rank in refused for name, reason in of_rank.items()},
            one_row_per_micro_batch=any(one_row),
        )
