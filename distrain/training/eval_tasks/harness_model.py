"""The model that lm-evaluation-harness sees. It treats text as the harness's `hf` model does, and passes ids on."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from lm_eval.api.model import TemplateLM
from lm_eval.models import utils as model_utils
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from distrain.errors import UserError
from distrain.training.eval_tasks.requests import Continuation, Continuations, Generations, Work

Ask = Callable[[Work], list[Any]]

_MAX_NEW_TOKENS = 256  # for a task that names none


class HarnessModel(TemplateLM):
    """Turns the harness's requests into `Work`, and `ask` answers that."""

    def __init__(self, tokenizer: Any, config: Any, ask: Ask) -> None:
        super().__init__()
        self.tokenizer, self._ask = tokenizer, ask
        self.max_length: int = model_utils.resolve_max_length(config, tokenizer)
        self._prefix = tokenizer.decode(self.prefix_token_id)

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self._prefix)
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens)

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        return self._scored((context, continuation) for _, context, continuation in requests)

    def loglikelihood_rolling(self, requests: Sequence[Any], **_: Any) -> list[float]:
        by_text = [self._windows(*request.args) for request in requests]
        scores = iter(self._scored(itertools.chain.from_iterable(by_text)))
        return [sum(logprob for logprob, _ in itertools.islice(scores, len(windows))) for windows in by_text]

    def _windows(self, text: str) -> list[tuple[list[int], list[int]]]:
        windows = get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self.max_length, context_len=1)
        return list(map(make_disjoint_window, windows))

    def _scored(self, pairs: Iterable[tuple[list[int], list[int]]]) -> list[tuple[float, bool]]:
        return self._ask(Continuations([self._cut(*pair) for pair in pairs]))

    def _cut(self, context: list[int], continuation: list[int]) -> Continuation:
        """A long context loses its beginning."""
        if not (context and 0 < len(continuation) <= self.max_length):
            raise UserError(
                f"a request has {len(context):,} tokens of context and {len(continuation):,} of continuation. Each "
                f"needs at least one, and the model has {self.max_length:,} positions"
            )
        return np.array((context + continuation)[-self.max_length - 1 :], dtype=np.int64), len(continuation)

    def generate_until(self, requests: Sequence[Any], **_: Any) -> list[str]:
        by_settings, texts = defaultdict(list), {}
        for place, request in enumerate(requests):
            by_settings[repr(request.args[1])].append(place)
        for places in by_settings.values():
            work = self._generations({place: requests[place].args[0] for place in places}, requests[places[0]].args[1])
            for place, ids in zip(places, self._ask(work), strict=True):
                text = self.tokenizer.decode(ids, skip_special_tokens=True)
                texts[place] = model_utils.postprocess_generated_text(text, list(work.stop_strings), None)
        return [texts[place] for place in range(len(requests))]

    def _generations(self, prompts: dict[int, str], settings: dict[str, Any]) -> Generations:
        keys = dict(model_utils.normalize_gen_kwargs(settings, _MAX_NEW_TOKENS))
        stops = model_utils.handle_stop_sequences(keys.pop("until"), self.tokenizer.eos_token)
        new_tokens, temperature = keys.pop("max_gen_toks"), float(keys.pop("temperature", 1))
        if "max_length" in keys:
            raise UserError("its generation_kwargs have max_length. Write max_gen_toks, the most new tokens")
        if (room := self.max_length - new_tokens) < 1:
            raise UserError(f"it generates {new_tokens:,} tokens, and the model has {self.max_length:,} positions")
        items = [
            (place, self.tok_encode(prompt)[-room:] or [self.prefix_token_id]) for place, prompt in prompts.items()
        ]
        return Generations(
            items, new_tokens, temperature if keys.pop("do_sample") else 0, tuple(filter(None, stops)), keys
        )
