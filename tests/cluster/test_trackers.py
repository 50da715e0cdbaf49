import json

import pytest

from distrain import load_recipe
from distrain.trackers import Trackers, open_trackers

pytestmark = pytest.mark.usefixtures("no_wandb_account", "workdir")


def recipe(*overrides):
    return load_recipe({"output_dir": "run", "model": {"path": "m"}, "data": {"train": "d"}}, overrides)


@pytest.mark.parametrize(("mode", "overrides"), [("", []), ("disabled", []), ("offline", ["log.to=[]"])])
def test_none_is_opened_unless_wanted(workdir, monkeypatch, mode, overrides):
    monkeypatch.setenv("WANDB_MODE", mode)
    assert open_trackers(recipe(*overrides), "id", 1).names == []
    assert not list(workdir.iterdir())


def test_one_that_fails_is_left_out_and_the_other_goes_on():
    class Recorder(list):
        log = close = list.append

    class Broken(Recorder):
        def log(self, line):
            raise OSError("No space left on device")

    trackers, working = Trackers(), Recorder()
    trackers.add("never started", lambda: 1 / 0)
    trackers.add("broken", Broken)
    trackers.add("working", lambda: working)
    trackers.log({"step": 1})
    assert trackers.names == ["working"]
    trackers.close({"error": "cannot read https://me:secret@example.invalid"})
    assert working == [{"step": 1}, {"error": "cannot read https://<hidden>@example.invalid"}]


@pytest.mark.slow
def test_tensorboard_shows_each_step_once_after_a_resume_and_no_shell_line(workdir):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for steps, loss in [(range(1, 8), 1.0), (range(6, 10), 2.0)]:
        trackers = open_trackers(recipe("log.to=tensorboard", "slurm.setup=unlock hunter2"), "id", steps[0])
        for step in steps:
            trackers.log({"step": step, "loss": loss, "grad_norm": None, "expert_load": [[0.5, 1.5]]})
        trackers.close({"status": "finished"})

    files = list((workdir / "run/tensorboard").iterdir())
    assert [file.suffix for file in files] == [".id"] * 2 and not any(b"hunter2" in file.read_bytes() for file in files)
    events = EventAccumulator("run/tensorboard").Reload()
    assert [(event.step, event.value) for event in events.Scalars("loss")] == [(n, 1 + (n > 5)) for n in range(1, 10)]
    assert events.Tags()["scalars"] == ["loss"]
    assert list(events.Histograms("expert_load/layer_0")[-1].histogram_value.bucket) == [0.5, 1.5]
    assert b'"finished"' in events.Tensors("summary/text_summary")[-1].tensor_proto.string_val[0]


@pytest.mark.slow
def test_samples_are_a_table_in_wandb_and_text_in_tensorboard(workdir, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.setenv("WANDB_MODE", "offline")
    trackers = open_trackers(recipe('log.to=["wandb", "tensorboard"]'), "id", 1)
    trackers.log_samples(4, [("Why?", "<b>Because</b>")])
    trackers.close({"status": "finished"})

    (table,) = workdir.glob("run/wandb/offline-run-*/files/media/table/*.json")
    assert json.loads(table.read_text())["data"] == [[4, "Why?", "<b>Because</b>"]]
    (text,) = EventAccumulator("run/tensorboard").Reload().Tensors("samples/0/text_summary")
    assert (text.step, text.tensor_proto.string_val[0]) == (4, b"    Why?\n\n    <b>Because</b>")
