"""The weights of a result: the base's, under the base's names, with the trained tensors replaced."""

import functools
import itertools
from collections.abc import Callable, Collection

import torch
from transformers.core_model_loading import revert_weight_conversion

from distrain.models.conversion import ConvertedWeights, Tensors
from distrain.models.lazy_model import LazyModel
from distrain.models.mtp_names import MtpNames
from distrain.models.weights import ALL_ROWS, Header, StoredWeights, rows_of
from distrain.modules.mtp import is_mtp


class ResultWeights(StoredWeights):
    """A reopened model as stored weights, with its adapter merged. An export writes these, and a later run reads them.

    A stored tensor that the model loads is made from the model's tensors. Any other is carried through from the base.
    Read them in the order of `names`, in which those that come from one live tensor follow each other.
    """

    def __init__(
        self, lazy_model: LazyModel, left_out: Collection[str] = (), value: Callable[[str], torch.Tensor] | None = None
    ) -> None:
        """`left_out` names tensors whose value is not recorded. `value` replaces the model's merged values."""
        self._lazy_model, self._value = lazy_model, value or lazy_model.merged
        layout = self._layout = lazy_model.base or ConvertedWeights(lazy_model.stored_as, lazy_model.model)
        self._first_name = {alias: name for name in lazy_model.stock_names for alias in lazy_model.aliases[name]}
        self._groups: dict[str, tuple[list[str], Callable[[Tensors], Tensors]]] = {}
        self._last_group: Tensors = {}
        self.carried = dict.fromkeys(layout.unused if lazy_model.base else ())
        self.buffers: set[str] = set()
        headers = {name: layout.stored.headers[name] for name in self.carried}
        for conversion in layout.conversions.values():
            headers |= self._add(conversion.live_names, functools.partial(layout.reverted, conversion))
        known = {self._first_name[name] for name in layout.names} | set(left_out)
        new = [name for name in lazy_model.stock_names if name not in known]
        for _, names in itertools.groupby(new, _layer_of):  # these get the names that `save_pretrained` would give
            headers |= self._add(list(names), self._under_new_names)
        if layout.mtp_names:
            headers |= self._add_copies(layout.mtp_names, new)
        super().__init__(headers)

    def _under_new_names(self, values: Tensors) -> Tensors:
        stored, mtp_names = revert_weight_conversion(self._lazy_model.model, values), self._layout.mtp_names
        return {mtp_names.stored(name): value for name, value in stored.items()} if mtp_names else stored

    def _add_copies(self, mtp_names: MtpNames, new: list[str]) -> dict[str, Header]:
        """Those of the embedding and the head that new MTP layers are stored with."""
        headers: dict[str, Header] = {}
        for index in sorted({int(name.split(".")[1]) for name in new if is_mtp(name)}):
            for key, name in mtp_names.copies(index).items():
                headers |= self._add([name], functools.partial(_renamed, key))
        return headers

    def _add(self, names: list[str], revert: Callable[[Tensors], Tensors]) -> dict[str, Header]:
        """Finds out on the meta device which stored tensors these live ones become."""
        lazy_model, known, headers = self._lazy_model, self._layout.stored.headers, {}
        empty = {}
        for name in names:
            first = self._first_name[name]
            is_buffer = not isinstance(lazy_model.tensors[first], torch.nn.Parameter)
            empty[name] = torch.empty(lazy_model.shapes[first], device="meta", dtype=torch.int if is_buffer else None)
        for key, tensor in revert(empty).items():
            self._groups[key] = names, revert
            self.buffers |= set() if tensor.is_floating_point() else {key}
            headers[key] = Header(known[key].dtype if key in known else "", list(tensor.shape))
        return headers

    def first_name(self, name: str) -> str:
        """One name for all the stored copies of a tensor, such as a tied one."""
        first = self._first_name[self._groups[name][0][0]] if name in self._groups else name
        if len(self._lazy_model.aliases.get(first, ())) > 1:
            return first
        is_plain = first in self._layout.names and self._layout.is_unconverted(first)
        return self._layout.stored_names(first)[0] if is_plain and name in self._groups else name

    def read(self, name: str, rows: slice = ALL_ROWS) -> torch.Tensor:
        if name in self.carried:
            return self._layout.stored.read(name, rows)
        if name not in self._last_group:
            names, revert = self._groups[name]
            self._last_group = revert({live: self._value(self._first_name[live]) for live in names})
        return rows_of(self._last_group.pop(name), rows)


def _renamed(key: str, values: Tensors) -> Tensors:
    (value,) = values.values()
    return {key: value}


def _layer_of(name: str) -> str | None:
    return next((part for part in name.split(".") if part.isdecimal()), None)
