"""The requests that vLLM and SGLang each take, behind one interface."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any

from distrain.rollouts.requests import Completion, Sampling
from distrain.rollouts.server import connection
from distrain.rollouts.server.connection import API_KEY, Connection, ServerError

_SAME_PATH = "The server must see the folder {} under that path: rollout.weights_dir names one that it shares."


@dataclass(frozen=True)
class Draw:
    """One sample to ask for."""

    prompt: Sequence[int]
    max_new_tokens: int
    seed: int
    sampling: Sampling
    stop_tokens: Sequence[int]

    @property
    def settings(self) -> dict[str, Any]:
        """Those that both servers name alike. All are sent, or the model's generation_config.json would fill them."""
        neutral = {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0, "presence_penalty": 0.0}
        chosen = {"temperature": self.sampling.temperature, "top_p": self.sampling.top_p or 1.0}
        return neutral | chosen | {"frequency_penalty": 0.0, "n": 1, "stop_token_ids": list(self.stop_tokens)}


class Api(ABC):
    """A running server. Each method checks its reply, and raises `ServerError`."""

    name: str
    _adapter_routes: str  # what precedes /load_lora_adapter
    _to_take_adapters: str  # how to start it
    _to_take_weights: str

    def __init__(self, server: Connection, models: list[dict[str, Any]]) -> None:
        """`models` is its /v1/models."""
        self.server = server
        base = next((model for model in models if not model.get("parent")), {})
        self.model, self.positions = base.get("id"), base.get("max_model_len")
        self.adapters_at_start = [model["id"] for model in models if model.get("parent")]

    @abstractmethod
    def complete(self, draw: Draw, adapter: str | None) -> Completion: ...

    @abstractmethod
    def _reload(self, folder: Path) -> None: ...

    def load_weights(self, folder: Path) -> None:
        """Also empties the prefix cache, which holds what the earlier weights computed."""
        with _advising(f"{self._to_take_weights} {_SAME_PATH.format(folder.parent)}".lstrip()):
            self._reload(folder)

    def load_adapter(self, name: str, folder: Path) -> None:
        """No two adapters have one name, so a server that has this name has taken an earlier try."""
        with _advising(f"{self._to_take_adapters} {_SAME_PATH.format(folder.parent)}"):
            try:
                self._command(
                    f"{self._adapter_routes}/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)}
                )
            except ServerError as error:
                if error.status != HTTPStatus.BAD_REQUEST or not {"already", "loaded"} <= _words_of(error):
                    raise

    def unload_adapter(self, name: str) -> bool:
        """Returns whether the server had it."""
        try:
            self._command(f"{self._adapter_routes}/unload_lora_adapter", {"lora_name": name})
        except ServerError as error:
            if error.status not in (HTTPStatus.BAD_REQUEST, HTTPStatus.NOT_FOUND):
                raise
            return False
        return True

    def _command(self, route: str, body: dict[str, Any]) -> None:
        reply = self.server.request(route, body)
        if reply.get("success") is False:
            raise self.server.error(f"refused {route}: {reply.get('message') or reply.get('error_message')}")

    def _completion(self, ids: Any, logprobs: Any, finish: Any) -> Completion:
        if finish not in ("stop", "length"):
            raise self.server.error(f"ended a sample for the reason {finish!r}")
        return Completion(list(ids), list(logprobs), is_cut_off=finish == "length")

    @contextmanager
    def _reading_a_sample(self) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, ValueError):
            raise self.server.error(
                f"sent a sample without its ids or log-probabilities. Upgrade {self.name}"
            ) from None


class Vllm(Api):
    name, _adapter_routes = "vLLM", "/v1"
    _to_take_adapters = (
        "Start it with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, --enable-lora and a --max-lora-rank of the adapter's "
        "or more."
    )
    _to_take_weights = "Start it with VLLM_SERVER_DEV_MODE=1."

    def complete(self, draw: Draw, adapter: str | None) -> Completion:
        body = {"model": adapter or self.model, "prompt": list(draw.prompt), "max_tokens": draw.max_new_tokens}
        body |= draw.settings | {"seed": draw.seed, "logprobs": 0, "return_token_ids": True}
        reply = self.server.request("/v1/completions", body)
        with self._reading_a_sample():
            (choice,) = reply["choices"]
            return self._completion(choice["token_ids"], choice["logprobs"]["token_logprobs"], choice["finish_reason"])

    def _reload(self, folder: Path) -> None:
        self._command("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})
        for pause in (0, *connection.PAUSES):  # it refuses while a request still holds a block
            time.sleep(pause)
            if self.server.request("/reset_prefix_cache", {}).get("success") is not False:
                return
        raise self.server.error("will not reset its prefix cache, as other requests are using it. Stop those")


class Sglang(Api):
    name, _adapter_routes = "SGLang", ""
    _to_take_adapters = (
        "Start it with --enable-lora, --lora-target-modules all and a --max-lora-rank of the adapter's or more, "
        "and without data parallelism."
    )
    _to_take_weights = ""

    def complete(self, draw: Draw, adapter: str | None) -> Completion:
        settings = draw.settings | {"sampling_seed": draw.seed, "max_new_tokens": draw.max_new_tokens}
        body = {"input_ids": list(draw.prompt), "return_logprob": True, "sampling_params": settings}
        reply = self.server.request("/generate", body | ({"lora_path": adapter} if adapter else {}))
        with self._reading_a_sample():
            tokens, finish = (reply["meta_info"][key] for key in ("output_token_logprobs", "finish_reason"))
            return self._completion([each[1] for each in tokens], [each[0] for each in tokens], finish["type"])

    def _reload(self, folder: Path) -> None:
        self._command("/update_weights_from_disk", {"model_path": str(folder), "flush_cache": True})


def connect(server: Connection) -> Api:
    """Finds out which of the two it is."""
    models: list[dict[str, Any]] = []
    try:
        models = server.request("/v1/models").get("data") or []
    except ServerError as error:
        if error.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            raise ServerError(f"{error} Give its key in {API_KEY}.") from None
        if error.status != HTTPStatus.NOT_FOUND:
            raise ServerError(f"{error} Correct the URL, or wait until the server has started.") from None
    owners = {model.get("owned_by") for model in models}
    if "vllm" not in owners and ("sglang" in owners or _has_route(server, "/get_model_info")):
        return Sglang(server, models)
    if "vllm" in owners or (models and _has_route(server, "/version")):
        return Vllm(server, models)
    raise server.error("is neither vLLM nor SGLang, by its /v1/models. Name the server's root, as http://HOST:8000")


def _has_route(server: Connection, route: str) -> bool:
    """For a router in front of a server, which lists the models as its own."""
    with suppress(ServerError):
        return bool(server.request(route))
    return False


@contextmanager
def _advising(fix: str) -> Iterator[None]:
    try:
        yield
    except ServerError as error:
        raise (ServerError(f"{error} {fix}", error.status) if error.status else error) from None


def _words_of(error: ServerError) -> set[str]:
    return set(str(error).replace(".", " ").split())
