"""Sparse upcycling: an MoE whose experts start as copies of a dense model's MLPs, and so computes the same function."""

from collections.abc import Callable

import torch
from transformers import CONFIG_MAPPING

from distrain.errors import UserError
from distrain.models.architecture import Architecture, build_config, in_both_spellings
from distrain.models.dummy import build_dummy_model
from distrain.models.lazy_model import LazyModel
from distrain.models.overrides import Keys
from distrain.models.weights import ALL_ROWS, rows_of
from distrain.modules.in_place import set_value
from distrain.modules.moe import is_fused, moe_blocks

_PAIRS = "These fit: qwen3 to qwen3_moe, and llama or mistral to mixtral."
_EXAMPLE = '{"model_type": "mixtral", "num_experts": 8, "num_experts_per_tok": 2}'
_NOT_CARRIED = ("model_type", "architectures", "auto_map", "_name_or_path")
_TOLERANCE = 1e-3


def upcycled_keys(dense: Architecture, wanted: Keys) -> Keys:
    """The MoE's config: the dense model's, with experts as wide as its MLP whose routing weights add up to 1."""
    if wanted.get("model_type") not in CONFIG_MAPPING or not any("experts" in key for key in wanted):
        raise UserError(f"model.upcycle needs an MoE's model_type and its number of experts, such as {_EXAMPLE}.")
    config_class, text = CONFIG_MAPPING[wanted["model_type"]], dense.config.get_text_config()
    known = {*config_class().to_dict(), "head_dim"}
    width = getattr(text, "intermediate_size", None)
    defaults = {"moe_intermediate_size": width, "norm_topk_prob": True, "num_experts_per_tok": 2}
    keys = {key: value for key, value in (text.to_dict() | defaults).items() if key in known - {*_NOT_CARRIED}}
    keys |= {config_class.attribute_map.get(key, key): value for key, value in wanted.items()}
    return in_both_spellings(build_config(config_class, keys, ""))


class UpcycledWeights:
    """The dense model's weights under the MoE's names. The routers are not among them: they start from the seed."""

    def __init__(self, dense: LazyModel, moe: LazyModel) -> None:
        self._dense, self._moe = dense, moe
        self._stacked: dict[str, list[str]] = {}  # the experts' matrices, each with the MLP's that make one expert's
        routers: set[str] = set()
        for block in moe_blocks(moe.model):
            routers |= {moe.name_of(tensor) for tensor in block.router.state_dict(keep_vars=True).values()}
            mlp = f"{block.name.rpartition('.')[0]}.mlp"
            if is_fused(block.experts):
                self._stacked[f"{block.name}.experts.gate_up_proj"] = [
                    f"{mlp}.gate_proj.weight",
                    f"{mlp}.up_proj.weight",
                ]
                self._stacked[f"{block.name}.experts.down_proj"] = [f"{mlp}.down_proj.weight"]
        self.names = [name for name in moe.stock_names if name not in routers]
        if problem := self._mismatch() or self._other_function():
            raise UserError(
                f"model.upcycle cannot make a {moe.config.model_type} of this {dense.config.model_type}: {problem}. "
                + _PAIRS
            )

    def read(self, name: str, rows: slice = ALL_ROWS) -> torch.Tensor:
        return rows_of(self._made_of(name, self._dense.value), rows).contiguous()

    def _made_of(self, name: str, value: Callable[[str], torch.Tensor]) -> torch.Tensor:
        if name not in self._stacked:
            return value(name)
        one_expert = torch.cat([value(part) for part in self._stacked[name]])
        return one_expert.expand(self._moe.shapes[name][0], *one_expert.shape)

    def _mismatch(self) -> str | None:
        shapes = self._dense.shapes
        used = [part for name in self.names for part in self._stacked.get(name, [name])]
        if not self._stacked or moe_blocks(self._dense.model):
            return "the first must be an MoE, and the second dense"
        if unmatched := [name for name in [*used, *shapes] if name not in shapes or name not in used]:
            return f"only one of them has {unmatched[0]}"
        for name in self.names:
            if (shape := self._made_of(name, self._dense.tensors.__getitem__).shape) != self._moe.shapes[name]:
                return f"{name} would have the shape {tuple(self._moe.shapes[name])}, not {tuple(shape)}"
        if len(set(getattr(self._dense.config, "layer_types", None) or ())) > 1:
            return "its layers have different kinds of attention"
        return None

    @torch.no_grad()
    def _other_function(self) -> str | None:
        """Equal names and shapes prove little, so the two run with random weights. All layers share one MLP."""
        dense, moe = (build_dummy_model(m.model_class, m.config, torch.device("cpu")) for m in (self._dense, self._moe))
        moe.config._experts_implementation = "eager"
        theirs, ours = dense.state_dict(keep_vars=True), moe.state_dict(keep_vars=True)
        stacks: dict[str, torch.Tensor] = {}
        for name, parts in self._stacked.items():
            if (matrix := name.rpartition(".")[2]) not in stacks:
                stacks[matrix] = self._made_of(name, theirs.__getitem__)
            stack = stacks[matrix]
            set_value(ours[name], stack)
            for part, value in zip(parts, stack[0].chunk(len(parts)), strict=True):
                set_value(theirs[part], value)
        for name in set(self.names) - self._stacked.keys():
            ours[name].data = theirs[name].data
        ids = torch.arange(8)[None]
        expected, found = dense(ids).logits, moe(ids).logits
        if (found - expected).norm() <= _TOLERANCE * expected.norm():
            return None
        return "with the same weights they give different logits. Check that the routing weights add up to 1"
