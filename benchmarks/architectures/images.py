"""Checks one image-text architecture on rows with images, against its stock processor, plain PyTorch and PEFT."""

import math
from pathlib import Path
from typing import Any

import peft
import torch
from transformers.models.auto import modeling_auto

from benchmarks.architectures import processors, shrink
from benchmarks.architectures.runs import Runs, Verdict, require_close, stock
from tests.support import oracle
from tests.support.vision_models import picture

TYPES = sorted(modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
_SIZES = [[(90, 60), (56, 120)], [], [(112, 112)]]  # of each row's images
_ANSWER = "it is so"


def check_images(model_type: str, folder: Path) -> dict[str, Any]:
    """As `check`, with the tower and the projector training too."""
    result = {"type": model_type, "verdict": "ok"}
    try:
        try:
            result["batches"] = _ImageTrial(model_type, folder, _SIZES).run()
        except Verdict as verdict:
            if "a row may have only one" not in verdict.args[1]:
                raise
            one_each = [sizes[:1] for sizes in _SIZES]
            result["batches"] = _ImageTrial(model_type, folder / "single", one_each).run() + ", one image in a row"
    except Verdict as verdict:
        result |= dict(zip(("verdict", "reason"), verdict.args, strict=True))
    return result


class _ImageTrial:
    """A tiny model of one type with its processor, and the runs on it."""

    def __init__(self, model_type: str, folder: Path, sizes: list[list[tuple[int, int]]]) -> None:
        self.model_type, self.base = model_type, folder / "base"
        with stock("skipped", "not shrunk"):
            try:
                self.processor = processors.save_with_processor(model_type, self.base)
            except processors.NeedsTorchvision:
                raise Verdict("skipped", "needs torchvision") from None
        self.chats, records = [], []
        for number, of_row in enumerate(sizes):
            pictures = {str(folder / f"{number}-{width}.png"): picture(width, height) for width, height in of_row}
            for path, each in pictures.items():
                each.save(path)
            parts = [part for _ in pictures for part in ({"type": "image"}, {"type": "text", "text": "and"})]
            user = {"role": "user", "content": [*parts, {"type": "text", "text": f"what {number}?"}]}
            messages = [user, {"role": "assistant", "content": _ANSWER}]
            self.chats.append((messages, list(pictures.values())))
            records.append({"messages": messages, "images": list(pictures)})
        self.runs = Runs(folder, records, {"path": str(self.base), "train_vision": True})

    def _load(self) -> Any:
        return oracle.load(self.base, shrink.model_class(self.model_type))

    def _loss(self, model: Any) -> torch.Tensor:
        learned, total = len(_ANSWER) + 1, torch.zeros(())
        for messages, pictures in self.chats:
            text = self.processor.tokenizer.apply_chat_template(messages, tokenize=False)
            inputs = processors.inputs_of(self.processor, text, pictures)
            logits = model(**inputs, use_cache=False).logits[0, -learned - 1 : -1]
            total = total + torch.nn.functional.cross_entropy(logits, inputs["input_ids"][0, -learned:])
        return total / len(self.chats)

    def run(self) -> str:
        """Returns whether its rows were packed."""
        self.runs.command("train")
        with stock("skipped", "does not train on these rows in stock code"):
            (loss := self._loss(model := self._load().train())).backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
        step = self.runs.lines("full")[0]
        require_close("the first loss", step["loss"], loss.item())
        require_close("the first grad_norm", step["grad_norm"], norm.item())
        self.runs.require_result_to_be_the_base(self.base)
        self._lora_run()
        return self.runs.batches()

    @torch.no_grad()
    def _require_adapter_to_load(self, folder: Path, before: float, after: float) -> None:
        with stock("wrong", "stock PEFT does not load the adapter"):
            loss = self._loss(peft.PeftModel.from_pretrained(self._load(), str(folder)).eval()).item()
        if not math.isclose(after - before, loss - before, rel_tol=0.02, abs_tol=1e-5):
            raise Verdict("wrong", f"the adapter's loss is {loss:.6f} in PEFT, and was {after:.6f}")

    def _lora_run(self) -> None:
        step, evaluation = self.runs.train_lora("model.lora.train_tokens=false", "checkpoint.adapter_only=true")
        self._require_adapter_to_load(self.runs.folder / "lora" / "final", step["loss"], evaluation["eval_loss"])
