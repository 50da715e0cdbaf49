"""A LoRA model with its adapters off, which is its base: a reference model that costs no second copy of the weights."""

from dataclasses import replace

from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper

from distrain.data.micro_batch import MicroBatch
from distrain.models.language_model import LanguageModel, Predictions

_ADAPTED = (BaseTunerLayer, AuxiliaryTrainingWrapper)


class BaseModelPass:
    """Predicts with the base. Call it without a gradient, within the forward pass that an engine wraps."""

    def __init__(self, language_model: LanguageModel) -> None:
        self._language_model = language_model
        self._adapted = [module for module in language_model.modules() if isinstance(module, _ADAPTED)]

    def __call__(self, batch: MicroBatch) -> Predictions:
        self._switch(off=True)
        try:
            predictions = self._language_model.predict(batch)
        finally:
            self._switch(off=False)
        return replace(predictions, head=getattr(predictions.head, "original_module", predictions.head))

    def _switch(self, *, off: bool) -> None:
        """PEFT's own switch also changes which tensors need a gradient, which no engine allows."""
        for module in self._adapted:
            vars(module)["_disable_adapters"] = off
