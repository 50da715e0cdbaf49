"""Checks one architecture through distrain's public commands, against plain PyTorch and stock PEFT."""

import contextlib
import math
import random
import re
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors.torch import load_file

from benchmarks.architectures import sampling, shrink
from benchmarks.architectures.runs import Runs, Verdict, require_close, stock
from distrain.errors import UserError
from tests.support import oracle


def check(model_type: str, folder: Path, *, only_sampler: bool = False) -> dict[str, Any]:
    """`verdict` is ok, refused, crashed or wrong; or skipped, where stock transformers cannot run the type on text."""
    result = {"type": model_type, "class": shrink.CLASS_NAMES[model_type], "verdict": "ok"}
    try:
        trial = _Trial(model_type, folder)
        if not only_sampler:
            result["batches"] = trial.full_run()
            trial.lora_run()
            trial.plan_at_full_size()
        result["sampler"] = trial.sample()
    except Verdict as verdict:
        result |= dict(zip(("verdict", "reason"), verdict.args, strict=True))
    return result


class _Trial:
    """A tiny model of one type, and the runs on it."""

    def __init__(self, model_type: str, folder: Path) -> None:
        self.model_type, self.folder, self.base = model_type, folder, folder / "base"
        draw = random.Random(0)
        all_ids = [draw.choices(range(shrink.FIRST_PLAIN_TOKEN, shrink.VOCABULARY), k=length) for length in (21, 6, 13)]
        self.rows = [{"input_ids": ids, "labels": ids} for ids in all_ids]
        with stock("skipped", "not shrunk"):
            model = shrink.tiny_model(model_type)
            model.save_pretrained(self.base)
        frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
        if model.config.is_encoder_decoder and "ForCausalLM" not in type(model).__name__:
            raise Verdict("skipped", "an encoder-decoder")
        with stock("skipped", "does not train on text alone"):
            model = self._load(self.base).train()
            for name in frozen:  # such as sinusoidal positions, which the class freezes and `from_pretrained` thaws
                model.get_parameter(name).requires_grad_(False)
            loss = sum(oracle.summed_loss(model, row) for row in self.rows) / oracle.targets_in(self.rows)
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
            self.expected = {"loss": loss.item(), "grad_norm": norm.item()}
        self.runs = Runs(folder, self.rows, {"path": str(self.base)}, max_length=32)

    def _load(self, folder: Path) -> Any:
        return oracle.load(folder, shrink.model_class(self.model_type))

    def full_run(self) -> str:
        """One step at a learning rate of almost 0. Returns whether its rows were packed."""
        self.runs.command("train")
        for figure in ("loss", "grad_norm"):
            require_close(f"the first {figure}", self.runs.lines("full")[0][figure], self.expected[figure])
        self.runs.require_result_to_be_the_base(self.base)
        return self.runs.batches()

    def lora_run(self) -> None:
        out = self.folder / "lora"
        step, evaluation = self.runs.train_lora()
        require_close("LoRA's first loss", step["loss"], self.expected["loss"])
        with stock("wrong", "stock PEFT does not load the adapter"):
            loss = oracle.evaluate(peft.PeftModel.from_pretrained(self._load(self.base), str(out / "final")), self.rows)
        # The change is compared, since it is small beside the loss.
        if not math.isclose(evaluation["eval_loss"] - step["loss"], loss - step["loss"], rel_tol=0.02, abs_tol=1e-5):
            raise Verdict("wrong", f"the adapter's loss is {loss:.6f} in PEFT, and was {evaluation['eval_loss']:.6f}")
        towers = "vision|visual|audio|image|projector"
        if adapted := [name for name in load_file(out / "final/adapter_model.safetensors") if re.search(towers, name)]:
            raise Verdict("wrong", f"{adapted[0]} adapts a tower")

    def sample(self) -> str:
        """Returns how the type is sampled."""
        model = self._load(self.base)
        try:
            oracle.logprobs_in_generate(model, self.rows[1]["input_ids"], self.rows[2]["input_ids"][:3])
        except Exception:
            return "not checked, as stock generate fails"
        try:
            label, error = sampling.check_sampler(self.model_type, model, self.base, self.folder / "sampled")
        except Exception as failure:
            verdict = "refused" if isinstance(failure, UserError) else "crashed"
            raise Verdict(verdict, f"generate: {type(failure).__name__}: {failure}"[:300]) from failure
        if not error <= sampling.TOLERANCE:
            raise Verdict("wrong", f"a sample's log-probability is {error:.2g} from its value alone, with {label}")
        return label

    def plan_at_full_size(self) -> None:
        config = shrink.full_size_config(self.model_type)
        with contextlib.suppress(Exception), torch.device("meta"):  # some defaults are no model at all
            shrink.model_class(self.model_type)._from_config(config)
            config.save_pretrained(self.folder / "full-size")
        if (self.folder / "full-size").is_dir():
            hardware = ("--device", "cuda", "--memory", "80", "--ranks", "8")
            self.runs.command("plan", f"model.path={self.folder / 'full-size'}", *hardware)
