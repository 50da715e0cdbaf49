"""What a model's `generation_config.json` asks of a sampler. transformers makes its logits processors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig, StopStringCriteria

from distrain.data.micro_batch import send
from distrain.results.result_form import stop_tokens
from distrain.rollouts.drafts import Draft
from distrain.rollouts.requests import Sampling

# The keys that change the logits, each with its value that does not. The first two kinds take a batch at once.
_WHEN_SAMPLING = {"top_k": 0, "top_p": 1, "top_h": 0, "min_p": 0, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0}
_FOR_ANY_ROW = {"repetition_penalty": 1, "suppress_tokens": None, "remove_invalid_values": False}
_FOR_ONE_ROW = {
    **{"no_repeat_ngram_size": 0, "encoder_no_repeat_ngram_size": 0, "encoder_repetition_penalty": 1},
    **{"min_length": 0, "min_new_tokens": 0, "guidance_scale": 1},
    **dict.fromkeys(("bad_words_ids", "sequence_bias", "begin_suppress_tokens", "watermarking_config")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")),
}
_OF_BEAM_SEARCH = ("num_beams", "length_penalty", "early_stopping", "renormalize_logits", "stop_strings")


@contextmanager
def without_generation_config(model: Any) -> Iterator[None]:
    """`generate` would fill in from it whatever a call leaves unset."""
    own, model.generation_config = model.generation_config, GenerationConfig()
    try:
        yield
    finally:
        model.generation_config = own


class GenerationRules:
    """The stop tokens, and the rest of a generation config if `sampling` obeys it. Its temperature never applies."""

    def __init__(self, model: Any, keys: dict[str, Any], sampling: Sampling, tokenizer: Any) -> None:
        self.model, self.tokenizer, self.temperature = model, tokenizer, sampling.temperature
        self.stop_tokens, self._own_stop_strings = stop_tokens(keys), sampling.stop_strings
        keys = {key: value for key, value in keys.items() if value is not None and sampling.obeys_generation_config}
        keys |= {} if sampling.top_p is None else {"top_p": sampling.top_p}
        neutral = _FOR_ANY_ROW | _FOR_ONE_ROW | (_WHEN_SAMPLING if self.temperature else {})
        self._keys = {key: keys[key] for key, value in neutral.items() if keys.get(key, value) != value}
        self.top_p = self._keys.pop("top_p") if self._keys.keys() == {"top_p"} else 1  # alone, it has faster code
        self._beam_keys = {key: keys[key] for key in _OF_BEAM_SEARCH if key in keys}
        self._stop_strings = StopStringCriteria(tokenizer, keys["stop_strings"]) if keys.get("stop_strings") else None
        self._processors: dict[Draft | None, Any] = {}

    @property
    def changes_logits(self) -> bool:
        return bool(self._keys)

    @property
    def searches_beams(self) -> bool:
        return self._beam_keys.get("num_beams", 1) > 1 and not self.temperature

    def scores(self, logits_BV: torch.Tensor, drafts: Sequence[Draft]) -> torch.Tensor:
        """The logits after the penalties, the temperature and the filters."""
        device = logits_BV.device
        if self._keys.keys() & _FOR_ONE_ROW.keys():
            rows = zip(drafts, logits_BV.split(1), strict=True)
            return torch.cat([self._processors_of(each, device)(_ids([each], device), row) for each, row in rows])
        ids_BL = _ids(drafts, device) if "repetition_penalty" in self._keys else None
        return self._processors_of(None, device)(ids_BL, logits_BV)

    def stops(self, draft: Draft) -> bool:
        """As in transformers, a stop string of the generation config may begin in the prompt."""
        if strings := self._own_stop_strings:
            ending = self.tokenizer.decode(draft.ids[-max(len(each.encode()) for each in strings) - 1 :])
            if any(each in ending for each in strings):
                return True
        if draft.ids[-1] in self.stop_tokens or not self._stop_strings:
            return draft.ids[-1] in self.stop_tokens
        return bool(self._stop_strings(_ids([draft], torch.device("cpu")), None))

    def search_beams(self, draft: Draft, inputs: dict[str, Any]) -> None:
        """Fills a draft by the beam search of transformers. `inputs` are the model's for its prompt."""
        keys = self._beam_keys | {"return_dict_in_generate": True, "output_logits": True, "use_cache": True}
        found = self._generate(draft.budget, keys, tokenizer=self.tokenizer, **inputs)
        logits = tuple(each.float() for each in found.logits)
        logprobs = self.model.compute_transition_scores(found.sequences, logits, found.beam_indices, True)
        draft.ids = found.sequences[0, len(draft.request.ids) :].tolist()
        draft.logprobs, draft.has_stopped = logprobs[0].tolist(), self.stops(draft)

    def _processors_of(self, draft: Draft | None, device: torch.device) -> Any:
        """For one draft, or for any."""
        if draft not in self._processors:
            self._processors[draft] = self._new_processors(draft, device)
        return self._processors[draft]

    def _new_processors(self, draft: Draft | None, device: torch.device) -> Any:
        """`generate` hands them to a decoding loop, and this one only returns them."""
        ids_BL = _ids([draft], device) if draft else torch.zeros(1, 1, dtype=torch.long, device=device)
        keys = {"do_sample": True, "temperature": float(self.temperature), "top_k": 0} if self.temperature else {}
        return self._generate(
            draft.budget if draft else 1,
            keys | {"use_cache": False},
            input_ids=ids_BL,
            attention_mask=torch.ones_like(ids_BL),
            custom_generate=lambda *_, logits_processor, **__: logits_processor,
        )

    def _generate(self, budget: int, keys: dict[str, Any], **arguments: Any) -> Any:
        tokens = {"eos_token_id": self.stop_tokens or None, "pad_token_id": next(iter(self.stop_tokens), 0)}
        config = GenerationConfig.from_dict(keys | self._keys | tokens | {"max_new_tokens": budget})
        with without_generation_config(self.model):
            return self.model.generate(generation_config=config, synced_gpus=False, **arguments)


def _ids(drafts: Sequence[Draft], device: torch.device) -> torch.Tensor:
    """With their prompts. Each is padded on the left with its own first token, as a penalty counts padding too."""
    rows = [[*each.request.ids, *each.ids] for each in drafts]
    width = max(map(len, rows))
    return send(np.array([row[:1] * (width - len(row)) + row for row in rows], np.int64), device)
