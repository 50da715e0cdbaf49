"""What a run begins from stays the same: a branch's origin, a base, and the reference of DPO."""

import json
import math
import os
import shutil
import signal

import pytest

from distrain.cli import main
from distrain.training import reference
from tests.support import tiny
from tests.support.ranks import Ranks
from tests.support.runs import Trial

pytestmark = pytest.mark.slow

PAIRS = [{"prompt": f"{n} + 1 =", "chosen": f" {n + 1}", "rejected": " no idea"} for n in range(100)]
DPO = {"objective__name": "dpo", "train__global_batch_size": 4, "data__eval": None}


class Killed(BaseException):
    """Stands for SIGKILL: no handler for errors sees it."""


@pytest.fixture
def base(tmp_path):
    return tiny.save_text_model(tmp_path / "base", num_hidden_layers=1)


def losses(trial):
    return {line["step"]: line["loss"] for line in trial.steps()}


@pytest.mark.parametrize("keep", [1, 9])
def test_a_branch_that_is_killed_before_its_first_checkpoint_keeps_its_origin(tmp_path, base, capsys, keep):
    keys = {"train__steps": 6, "checkpoint__keep": keep}
    parent = Trial(tmp_path / "parent", base, **keys).train(train__stop_at_step=2)
    keys |= {"checkpoint__resume_from": parent.out, "optim__lr": 0.003}
    unbroken, branch = (Trial(tmp_path / name, base, **keys) for name in ("unbroken", "branch"))
    unbroken.train()
    (tmp_path / "kill.py").write_text("import os\n\ndef kill(step):\n    os.kill(os.getpid(), 9)\n")
    assert branch.start(1, callbacks=f"{tmp_path}/kill.py:kill").wait() == [-signal.SIGKILL]
    assert branch.checkpoints() == []
    parent.train(train__stop_at_step=4)
    assert (2 in parent.checkpoints()) == (keep > 1)

    assert losses(branch.train()) == pytest.approx(losses(unbroken), rel=1e-6)
    assert branch.manifest(6)["progress"]["origin"]["step"] == 2
    assert not (branch.out / "checkpoints" / ".origin").exists()
    assert list(losses(branch.train(1, "--overwrite"))) == [5, 6]


def test_a_branch_follows_its_moved_origin_and_refuses_another(tmp_path, base, capsys):
    parent, other = (Trial(tmp_path / name, base, train__steps=1).train() for name in ("parent", "other"))
    branch = Trial(tmp_path, base).train(checkpoint__resume_from=parent.out, train__stop_at_step=2)
    moved = parent.out.rename(tmp_path / "moved")
    assert "already holds a run at step 2" in branch.refusal(capsys, checkpoint__resume_from=other.out)
    assert list(losses(branch.train(checkpoint__resume_from=moved))) == [2, 3]


def test_a_checkpoint_that_a_resumed_run_needs_as_its_base_is_not_pruned(tmp_path, base):
    parent = Trial(tmp_path / "parent", base, checkpoint__keep=1).train(train__stop_at_step=1)
    status, stopped = parent.out / "status.json", parent.status()
    status.write_text(json.dumps(stopped | {"status": "finished"}))  # as if it had stopped early, and later went on
    child = Trial(tmp_path, parent.out / "checkpoints" / "step-1", model__lora={"rank": 2})
    child.train(train__stop_at_step=1)
    status.write_text(json.dumps(stopped))
    child.train(train__stop_at_step=2)
    assert parent.train().checkpoints() == [1, 3]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_branch_of_a_dpo_run_reads_its_parents_table(tmp_path, base, capsys, precision):
    first = Trial(tmp_path / "first", base, train__steps=1).train()
    keys = DPO | {"checkpoint__restart_schedule": True, "checkpoint__resume_from": first.out}
    parent = Trial(tmp_path / "parent", base, PAIRS[:8], **keys).train(train__steps=2)
    expected = Trial(tmp_path / "unbroken", base, PAIRS[:8], **keys).train(train__steps=4)
    shutil.rmtree(first.out / "checkpoints")
    keys = DPO | {"checkpoint__resume_from": parent.out, "train__steps": 4, "train__precision": precision}
    branch = Trial(tmp_path / "branch", base, PAIRS[:8], **keys).train(train__stop_at_step=3)
    error = Trial(tmp_path / "other", base, PAIRS[8:16], **keys).refusal(capsys)
    assert "set objective.reference" in error
    shutil.rmtree(parent.out)
    tolerance = 1e-5 if precision == "fp32" else 2e-2
    assert losses(branch.train()) == pytest.approx({step: losses(expected)[step] for step in (3, 4)}, abs=tolerance)


@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize("how", ["signal", "kill"])
def test_the_reference_pass_goes_on_from_what_it_had_scored(tmp_path, base, capsys, monkeypatch, how, is_named):
    keys = DPO | {"train__global_batch_size": 50, "train__steps": 2, "objective__reference": base if is_named else None}
    trial, scored, scores = Trial(tmp_path, base, PAIRS, **keys), [], reference._scores

    def interrupted(*arguments):
        if len(scored) == 1 and how == "kill":
            scored.append(0)
            raise Killed
        if not scored and how == "signal":
            os.kill(os.getpid(), signal.SIGTERM)
        scored.append(len(arguments[-1]))
        return scores(*arguments)

    monkeypatch.setattr(reference, "_scores", interrupted)
    if how == "kill":
        with pytest.raises(Killed):
            main(trial.words())
    else:
        trial.train()
        assert (trial.status()["status"], trial.status()["stopped_by"], trial.lines()) == ("stopped", "SIGTERM", [])
    assert sum(scored) == 32
    trial.train()
    assert sum(scored) == len(PAIRS)
    assert losses(trial)[1] == pytest.approx(math.log(2), abs=1e-6)
    assert not list(trial.out.glob(".unfinished*"))


def train_with_a_signal_on_rank_1(words):
    scores = reference._scores

    def signalled(*arguments):
        if os.environ["RANK"] == "1":
            os.kill(os.getpid(), signal.SIGTERM)
        return scores(*arguments)

    reference._scores = signalled
    return main(words)


def test_a_signal_to_one_rank_stops_the_reference_pass_on_all(tmp_path, base, capsys):
    trial = Trial(tmp_path, base, PAIRS, **DPO | {"train__global_batch_size": 50, "train__steps": 2})
    Ranks(2, train_with_a_signal_on_rank_1, trial.words()).results()
    assert trial.status()["status"] == "stopped"
    assert losses(trial.train())[1] == pytest.approx(math.log(2), abs=1e-6)
    assert "log-probabilities of 36 pairs" in capsys.readouterr().out


@pytest.mark.parametrize(("first", "then"), [("nf4", None), ("int8", None), (None, "nf4")])
def test_a_reference_that_is_an_adapter_runs_on_its_quantized_base(tmp_path, base, first, then):
    before = Trial(tmp_path / "before", base, model__lora={"rank": 2}, model__quantize=first).train()
    keys = {
        "model__path": None,
        "model__adapter": before.out,
        "model__quantize": then,
        "objective__reference": before.out,
    }
    (line,) = Trial(tmp_path, base, PAIRS[:4], **DPO, **keys).train(train__steps=1).steps()
    assert (line["loss"], line["reward_chosen"]) == pytest.approx((math.log(2), 0), abs=1e-6)


def test_eval_takes_the_reference_of_the_run_that_it_names_and_refuses_to_go_without(tmp_path, base, capsys):
    trial = Trial(tmp_path, base, PAIRS[:4], objective__name="dpo").train()
    assert main(["eval", *trial.words()]) == 2
    assert "objective.reference" in capsys.readouterr().err
    assert main(["eval", *trial.words(model__path=trial.out), "--json"]) == 0
    expected = trial.evaluations()[-1]["eval_reward_margin"]
    assert json.loads(capsys.readouterr().out)["eval_reward_margin"] == pytest.approx(expected, rel=1e-3)
