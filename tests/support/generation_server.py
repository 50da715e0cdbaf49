"""Stand-ins for vLLM 0.32 and SGLang 1.0 on loopback. They sample with stock transformers and PEFT.

Routes, defaults, replies and errors follow those servers' sources, with their traps: settings that a request leaves
out come from generation_config.json, and vLLM's prefix cache outlives a reload.
"""

import copy
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

MOST_RANK = 16


class Refusal(Exception):
    def __init__(self, status, body):
        self.status, self.body = status, body


class Dropped(Exception):
    """The connection is closed with no reply."""


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        text = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        try:
            status, reply = 200, self.server.answer(self.path, json.loads(text or "{}"), self.headers["Authorization"])
        except Refusal as refusal:
            status, reply = refusal.status, refusal.body
        except Dropped:
            return
        content = (reply if isinstance(reply, str) else json.dumps(reply)).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST

    def log_message(self, *_):
        pass


class StandIn(ThreadingHTTPServer):
    """A context. `before(route, body)` sees each request first, and may raise `Refusal` or `Dropped`."""

    request_queue_size = 512

    def __init__(self, base, key=None, positions=1024):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.base, self.key, self.positions = str(base), key, positions
        self.url, self.before = f"http://127.0.0.1:{self.server_port}", lambda route, body: None
        self.requests, self.samples, self.loads = [], [], []
        self.skew = lambda logprobs: logprobs
        self._one_at_a_time = threading.Lock()
        self.restart()

    def restart(self):
        self.model = self.cached = AutoModelForCausalLM.from_pretrained(self.base)
        self.defaults, self.adapters = self.model.generation_config.to_diff_dict(), {}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def answer(self, route, body, authorization):
        if self.key and authorization != f"Bearer {self.key}":
            raise Refusal(401, {"error": "Unauthorized"})
        self.requests.append((route, body))
        self.before(route, body)
        if route not in self.routes:
            raise Refusal(404, {"detail": "Not Found"})
        with self._one_at_a_time:
            return getattr(self, self.routes[route])(body)

    def models(self, _):
        base = {"id": self.base, "owned_by": self.owner, "parent": None, "max_model_len": self.positions}
        return {"data": [base, *({"id": name, "owned_by": self.owner, "parent": self.base} for name in self.adapters)]}

    def add_adapter(self, name, path):
        """Returns why it cannot, if so."""
        if not Path(path, "adapter_config.json").is_file():
            return f"No adapter found for {path}"
        config = json.loads(Path(path, "adapter_config.json").read_text())
        if config["use_dora"] or config["r"] > MOST_RANK:
            return f"DoRA is not supported, nor a LoRA rank greater than max_lora_rank {MOST_RANK}."
        self.adapters[name] = PeftModel.from_pretrained(copy.deepcopy(self.model), path).eval()
        self.note_load(path)
        return None

    def note_load(self, path):
        """With what else is in the shared folder just then."""
        self.loads.append((path, sorted(entry.name for entry in Path(path).parent.iterdir())))

    @torch.no_grad()
    def draw(self, model, prompt, most, settings, seed, *, is_processed=True):
        settings = {"temperature": 1.0, "top_k": -1} | self.defaults | settings
        ids, logprobs, generator = [], [], torch.Generator().manual_seed(seed or 0)
        stops = {self.model.config.eos_token_id, *settings.get("stop_token_ids", ())}
        while len(ids) < most and not stops.intersection(ids):
            raw = model(torch.tensor([prompt + ids])).logits[0, -1]
            logits = raw / (settings["temperature"] or 1)
            if settings["top_k"] > 0:
                logits = logits.masked_fill(logits < logits.topk(settings["top_k"]).values[-1], -torch.inf)
            drawn = torch.multinomial(logits.softmax(0), 1, generator=generator)
            ids.append(int(drawn if settings["temperature"] else logits.argmax()))
            logprobs.append((logits if is_processed else raw).log_softmax(0)[ids[-1]].item())
        logprobs = self.skew(logprobs)
        self.samples.append({"load": len(self.loads), "prompt": prompt, "ids": ids, "logprobs": logprobs} | settings)
        return ids, logprobs, "stop" if ids[-1] in stops else "length"


class Vllm(StandIn):
    owner = "vllm"

    def __init__(self, base, *, dev_mode=True, updates_lora=True, processed_logprobs=True, **options):
        super().__init__(base, **options)
        self.processed_logprobs, self.refused_resets = processed_logprobs, 0
        self.routes = {"/v1/models": "models", "/v1/completions": "complete"}
        if dev_mode:
            self.routes |= {"/collective_rpc": "collective_rpc", "/reset_prefix_cache": "reset_prefix_cache"}
        if updates_lora:
            self.routes |= {"/v1/load_lora_adapter": "load_adapter", "/v1/unload_lora_adapter": "unload_adapter"}

    @staticmethod
    def error(status, message):
        return Refusal(status, {"error": {"message": message, "code": status}})

    def complete(self, body):
        if body["model"] != self.base and body["model"] not in self.adapters:
            raise self.error(404, f"The model `{body['model']}` does not exist.")
        model, most = self.adapters.get(body["model"], self.cached), body.get("max_tokens", 16)
        settings = {key: value for key, value in body.items() if key not in ("prompt", "logprobs")}
        ids, logprobs, finish = self.draw(
            model, body["prompt"], most, settings, body.get("seed"), is_processed=self.processed_logprobs
        )
        choice = {"finish_reason": finish, "token_ids": ids if body.get("return_token_ids") else None}
        return {
            "choices": [choice | {"logprobs": None if body.get("logprobs") is None else {"token_logprobs": logprobs}}]
        }

    def collective_rpc(self, body):
        path = body["kwargs"]["weights_path"]
        if body["method"] != "reload_weights" or not Path(path).is_dir():
            raise self.error(500, "Call to collective_rpc method failed")
        self.model = AutoModelForCausalLM.from_pretrained(path)
        self.note_load(path)
        return {"results": [None]}

    def reset_prefix_cache(self, _):
        self.refused_resets -= 1
        if self.refused_resets < 0:
            self.cached = self.model
        return {"success": self.refused_resets < 0}

    def load_adapter(self, body):
        name = body["lora_name"]
        if name in self.adapters and not body.get("load_inplace"):
            raise self.error(400, f"The lora adapter '{name}' has already been loaded.")
        if failure := self.add_adapter(name, body["lora_path"]):
            raise self.error(404 if "found" in failure else 500, failure)
        return f"Success: LoRA adapter '{name}' added successfully."

    def unload_adapter(self, body):
        if self.adapters.pop(body["lora_name"], None) is None:
            raise self.error(404, f"The lora adapter '{body['lora_name']}' cannot be found.")
        return f"Success: LoRA adapter '{body['lora_name']}' removed successfully."


class Sglang(StandIn):
    owner = "sglang"

    def __init__(self, base, **options):
        super().__init__(base, **options)
        self.routes = {"/v1/models": "models", "/generate": "generate", "/update_weights_from_disk": "update_weights"}
        self.routes |= {"/load_lora_adapter": "load_adapter", "/unload_lora_adapter": "unload_adapter"}

    def generate(self, body):
        name, settings = body.get("lora_path"), body["sampling_params"]
        if name and name not in self.adapters:
            raise Refusal(400, {"error": {"message": f"Got LoRA adapter that has never been loaded: {name}"}})
        model, most = self.adapters.get(name, self.model), settings.get("max_new_tokens", 128)
        ids, logprobs, finish = self.draw(model, body["input_ids"], most, settings, settings.get("sampling_seed"))
        tokens = {"output_token_logprobs": [[value, token, None] for value, token in zip(logprobs, ids, strict=False)]}
        meta = {"finish_reason": {"type": finish}} | (tokens if body.get("return_logprob") else {})
        return {"output_ids": ids, "meta_info": meta}

    def update_weights(self, body):
        if not Path(body["model_path"]).is_dir():
            raise Refusal(
                400, {"success": False, "message": "Failed to get weights iterator", "num_paused_requests": 0}
            )
        self.model = AutoModelForCausalLM.from_pretrained(body["model_path"])
        self.note_load(body["model_path"])
        return {"success": True, "message": "Succeeded to update model weights.", "num_paused_requests": 0}

    def load_adapter(self, body):
        name = body["lora_name"]
        is_loaded = name in self.adapters and f"Failed to load LoRA adapter {name} because it is already loaded"
        if failure := is_loaded or self.add_adapter(name, body["lora_path"]):
            raise Refusal(400, {"success": False, "error_message": failure})
        return {"success": True, "error_message": None}

    def unload_adapter(self, body):
        if self.adapters.pop(body["lora_name"], None) is None:
            raise Refusal(
                400, {"success": False, "error_message": f"LoRA with name {body['lora_name']} does not exist."}
            )
        return {"success": True, "error_message": None}
