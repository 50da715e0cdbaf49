"""`export --average`: the mean of a run's last checkpoints."""

import peft
import pytest
import torch
from safetensors.torch import load_file

import distrain
from distrain.cli import main
from tests.support import oracle
from tests.support.runs import Trial

KEPT = {"train__steps": 4, "checkpoint__every": 1, "checkpoint__keep": 4}


def mean_of(states):
    return {name: torch.stack([state[name] for state in states]).mean(0) for name in states[0]}


def test_it_is_the_mean_of_the_master_weights(tmp_path, model_of, capsys):
    trial = Trial(tmp_path, model_of("deepseek_v3"), moe__balance="bias", model__freeze=["lm_head"], **KEPT).train()
    for source, steps in [(trial.out, [2, 3, 4]), (trial.out / "checkpoints" / "step-2", [1, 2])]:
        out = tmp_path / source.name.upper()
        assert main(["export", str(source), str(out), "--average", str(len(steps))]) == 0
        found, masters = oracle.load(out).state_dict(), mean_of([trial.saved_state(step) for step in steps])
        assert torch.equal(found.pop("lm_head.weight"), oracle.load(trial.model).lm_head.weight)
        torch.testing.assert_close(found, {name: masters[f"weights/{name}"] for name in found}, atol=1e-6, rtol=0)
        assert f"`{steps}`" in (out / "README.md").read_text() and "eval_loss" not in (out / "README.md").read_text()
    for source, count, said in [
        (trial.out, "5", "has 4 (step 1, 2, 3, 4). Average fewer, or train with checkpoint.keep=5"),
        (trial.out, "0", "1 or more"),
        (trial.out / "final", "2", "needs a run with checkpoints"),
        (trial.model, "2", "needs a run with checkpoints"),
    ]:
        assert main(["export", str(source), str(tmp_path / "refused"), "--average", count]) == 2
        assert said in capsys.readouterr().err and not (tmp_path / "refused").exists()


@pytest.mark.slow
def test_adapters_are_merged_before_the_mean(tmp_path, model_of):
    trial = Trial(tmp_path, model_of("llama"), model__lora={"rank": 4}, **KEPT).train()
    merged = []
    for step in (3, 4):
        distrain.export(trial.out / "checkpoints" / f"step-{step}", tmp_path / str(step))
        model = peft.PeftModel.from_pretrained(oracle.load(trial.model), str(tmp_path / str(step)))
        merged.append(model.merge_and_unload().state_dict())
    distrain.export(trial.out, tmp_path / "mean", average=2)
    torch.testing.assert_close(load_file(tmp_path / "mean" / "model.safetensors"), mean_of(merged), atol=1e-6, rtol=0)
    with pytest.raises(distrain.UserError, match="is no adapter"):
        distrain.export(trial.out, tmp_path / "adapter", average=2, adapter_only=True)
