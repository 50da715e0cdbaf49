"""A result is never passed off as finished or current when it is not."""

import functools
import json
import shutil

import pytest

import distrain
from distrain.checkpoint.format import Checkpoint, with_progress
from distrain.cli import main
from distrain.runtime.run_folder import RunFolder
from tests.support import tiny
from tests.support.runs import Trial

pytestmark = pytest.mark.slow

LOSS = "SCALE = 1\n\n\ndef loss(tokens):\n    return -SCALE * tokens.logprobs\n"
FAILS = "def fail(step):\n    if step.number == 3:\n        raise ValueError('broken')\n"
STOPS = "def stop(step):\n    if step.number == 2:\n        step.stop()\n"
WORSENS = "def score(step):\n    return {'score': [5, 4, 6, 3, 7, 8][step.number - 1]}\n"


def written(path, code):
    path.write_text(code)
    return f"{path}:{code.split('def ')[1].partition('(')[0]}"


def uses_of(trial, path, out):
    return [
        ["eval", str(path)],
        ["export", str(path), str(out / "exported")],
        ["generate", str(path), "Hi", "--max-new-tokens", "1"],
        trial.words(model__path=path, output_dir=out / "tuned", callbacks=[], train__steps=1),
    ]


@pytest.fixture
def base(tmp_path):
    return tiny.save_text_model(tmp_path / "base", num_hidden_layers=1)


@pytest.mark.parametrize("fate", ["failed", "was killed"])
def test_a_run_that_broke_off_is_refused_and_its_checkpoint_works_when_named(tmp_path, base, capsys, fate):
    trial = Trial(tmp_path, base, train__steps=4).train(train__stop_at_step=2)
    ending = {"status": "failed", "error": "out of memory"} if fate == "failed" else {"status": "running"}
    (trial.out / "status.json").write_text(json.dumps(trial.status() | ending))
    for words in uses_of(trial, trial.out, tmp_path):
        assert main(words) == 2
        error = capsys.readouterr().err
        assert fate in error
        assert "checkpoints/step-2" in error
    for words in uses_of(trial, trial.out / "checkpoints" / "step-2", tmp_path):
        assert main(words) == 0


def test_a_run_that_a_callback_failed_is_refused(tmp_path, base, capsys):
    trial = Trial(tmp_path, base, train__steps=4, callbacks=written(tmp_path / "fails.py", FAILS))
    assert main(trial.words(checkpoint__every=2)) == 1
    assert main(["export", str(trial.out), str(tmp_path / "exported")]) == 2
    assert f"checkpoints/step-{trial.checkpoints()[-1]}" in capsys.readouterr().err


@pytest.mark.parametrize("state", ["stopped", "running"])
def test_a_stopped_or_running_run_works_and_says_its_step(tmp_path, base, capsys, state):
    trial = Trial(tmp_path, base, train__steps=4).train(train__stop_at_step=2)
    folder = RunFolder(trial.out)
    if state == "running":
        folder.lock()
        folder.write_status(trial.status() | {"status": "running"})
    for words in uses_of(trial, trial.out, tmp_path):
        capsys.readouterr()
        assert main(words) == 0
        assert "".join(capsys.readouterr()).count(f"is {state}; this is its step 2 of 4") == 1
    folder.unlock()


def other_weights(folder):
    return tiny.save_text_model(folder, num_hidden_layers=1, initializer_range=0.2)


def edit_json(file, **keys):
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))


@pytest.mark.parametrize("has_checkpoints", [True, False])
def test_a_finished_run_is_refused_once_an_input_has_changed(tmp_path, base, capsys, has_checkpoints):
    code, template = tmp_path / "loss.py", tmp_path / "chat.jinja"
    template.write_text("{{ messages }}")
    trial = Trial(tmp_path, base, objective__name=written(code, LOSS), data__chat_template=template).train()
    if not has_checkpoints:
        shutil.rmtree(trial.out / "checkpoints")
    other = other_weights(tmp_path / "other")
    edits = {
        "model.path: ": (base / "model.safetensors", lambda file: shutil.copy(other / file.name, file)),
        "model.path (config): ": (base / "config.json", lambda file: edit_json(file, rms_norm_eps=0.1)),
        "model.path (tokenizer): ": (base / "tokenizer_config.json", lambda file: edit_json(file, eos_token="<s>")),
        "data.chat_template: ": (template, lambda file: file.write_text("{{ messages[0] }}")),
        "objective.name: ": (code, lambda file: file.write_text(LOSS.replace("= 1", "= 2"))),
        "rows.jsonl: ": (trial.data, lambda file: file.write_text('{"input_ids": [4, 5]}\n')),
    }
    for label, (file, edit) in edits.items():
        content = file.read_bytes()
        edit(file)
        assert f"{label}its content has changed" in trial.refusal(capsys)
        file.write_bytes(content)
    code.write_text(f"# A comment.\nUNUSED = 2\n{LOSS}")
    shutil.rmtree(base)
    assert main(trial.words()) == 0
    assert "already finished" in capsys.readouterr().out


def test_a_finished_run_is_refused_once_its_teacher_or_the_run_before_it_is_another(tmp_path, base, capsys):
    first = Trial(tmp_path / "first", base, train__steps=1).train()
    teacher = other_weights(tmp_path / "teacher")
    second = Trial(tmp_path, first.out, train__steps=1, objective={"name": "distill", "teacher": teacher}).train()
    first.train(1, "--overwrite", optim__lr=0.1)
    shutil.copy(base / "model.safetensors", teacher)
    error = second.refusal(capsys)
    assert "model.path: its content" in error
    assert "objective.teacher: its content" in error


def test_a_stopped_run_goes_on_with_a_corrected_loss_but_not_with_other_weights(tmp_path, base, capsys):
    code = tmp_path / "loss.py"
    trial = Trial(tmp_path, base, objective__name=written(code, LOSS)).train(train__stop_at_step=1)
    code.write_text(LOSS.replace("= 1", "= 2"))
    trial.train(train__stop_at_step=2)
    shutil.copy(other_weights(tmp_path / "other") / "model.safetensors", base)
    assert "model.path: its content has changed" in trial.refusal(capsys)


def test_more_patience_lets_a_run_that_stopped_early_go_on(tmp_path, base, capsys):
    keys = {"train__steps": 6, "callbacks": written(tmp_path / "score.py", WORSENS)}
    keys["train__best"] = {"metric": "score", "mode": "min"}
    patient = Trial(tmp_path / "patient", base, **keys).train(train__best__patience=5)
    trial = Trial(tmp_path, base, **keys).train(train__best__patience=1)
    assert (len(trial.steps()), trial.status()["best"]["step"]) == (3, 2)
    assert len(trial.train(train__best__patience=1).steps()) == 3

    shutil.move(trial.out / "checkpoints", tmp_path / "away")
    assert "no checkpoint left" in trial.refusal(capsys, train__best__patience=5)
    shutil.move(tmp_path / "away", trial.out / "checkpoints")

    trial.train(train__best__patience=5)
    assert [line["loss"] for line in trial.steps()] == [line["loss"] for line in patient.steps()]
    assert trial.status()["best"]["step"] == 4
    assert "finished_by" not in trial.status()
    assert all(tensor.equal(patient.weights()[name]) for name, tensor in trial.weights().items())
    assert (trial.out / "final-step-3" / "model.safetensors").is_file()


@pytest.mark.parametrize("change", ["edited", "removed"])
def test_a_run_that_a_callback_ended_goes_on_without_it(tmp_path, base, change):
    code = tmp_path / "stops.py"
    trial = Trial(tmp_path, base, train__steps=4, callbacks=written(code, STOPS)).train()
    assert len(trial.train().steps()) == 2
    code.write_text(STOPS.replace("== 2", "== 9"))
    assert len(trial.train(**({"callbacks": []} if change == "removed" else {})).steps()) == 4


def test_a_finished_run_is_refused_once_a_value_bound_to_its_loss_has_changed(tmp_path, base):
    def train(by):
        loss = functools.partial(lambda tokens, by: -by * tokens.logprobs, by=by)
        return distrain.train(json.loads(trial.file.read_text()) | {"objective": {"name": loss}})

    trial = Trial(tmp_path, base)
    assert train(1) == train(1)
    with pytest.raises(distrain.UserError, match="bound values"):
        train(2)
    shutil.rmtree(trial.out / "final")
    with pytest.raises(distrain.UserError, match="bound values"):
        train(2)
    assert train(1)["status"] == "finished"


def test_a_run_stays_finished_that_a_corrected_callback_ended_at_the_step_where_it_had_failed(tmp_path, base):
    code = tmp_path / "stops.py"
    trial = Trial(tmp_path, base, callbacks=written(code, STOPS.replace("step.stop()", "step.stpo()")))
    assert main(trial.words()) == 1
    code.write_text(STOPS)
    assert len(trial.train().steps()) == len(trial.train().steps()) == 2


def test_a_run_whose_default_direction_was_wrong_takes_the_right_one(tmp_path, base):
    code = written(tmp_path / "score.py", WORSENS.replace("'score'", "'accuracy'"))
    trial = Trial(tmp_path, base, train__steps=6, callbacks=code, train__best__metric="accuracy")
    trial.train(train__best__mode="min", train__stop_at_step=2)
    path, manifest = trial.out / "checkpoints" / "step-2", trial.manifest(2)
    manifest["unset"].append("train.best.mode")
    (path / "manifest.json").write_text(json.dumps(with_progress(manifest, Checkpoint(path).progress)))
    assert trial.train().status()["best"] == trial.train().status()["best"] == {"step": 6, "value": 8}


def test_a_run_goes_on_though_the_one_that_it_began_from_has_since_been_killed(tmp_path, base):
    first = Trial(tmp_path / "first", base).train(train__stop_at_step=1)
    second = Trial(tmp_path, first.out, objective={"name": "distill", "teacher": first.out})
    second.train(train__stop_at_step=1)
    (first.out / "status.json").write_text(json.dumps(first.status() | {"status": "running"}))
    assert second.train().train().status()["status"] == "finished"
