"""A run removes or replaces only what it can prove that it wrote."""

import json
import shutil
from pathlib import Path

import pytest
from torch.utils.tensorboard import SummaryWriter

from distrain.cli import main
from tests.support import oracle
from tests.support.runs import Trial


@pytest.fixture(scope="module")
def finished(tmp_path_factory, model_of):
    return Trial(tmp_path_factory.mktemp("finished"), model_of("llama"), checkpoint__every=1).train()


@pytest.fixture
def copy(tmp_path, finished):
    trial = Trial(tmp_path, finished.model)
    shutil.copytree(finished.out, trial.out)
    return trial


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def write(path, text="mine\n"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@pytest.mark.parametrize("flags", [[], ["--overwrite"]], ids=["plain", "overwrite"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("final/thesis.pdf", "mine"),
        ("final", "mine"),
        ("metrics.jsonl", '{"step": 1, "loss": 2.0}\n'),
        ("status.json", '{"status": "running", "step": 7}'),
        ("status.json", "all well"),
        ("checkpoints/step-100/model.pt", "mine"),
        ("checkpoints", "mine"),
    ],
)
def test_a_file_of_the_users_is_never_replaced(tmp_path, model_of, monkeypatch, capsys, name, text, flags):
    trial = Trial(tmp_path, model_of("llama"), output_dir=".")  # beside recipe.json, whose name proves nothing
    monkeypatch.chdir(tmp_path)
    write(tmp_path / name, text)
    before = contents(tmp_path)
    assert name.partition("/")[0] in trial.refusal(capsys, *flags)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("kept", [["final"], ["final", "recipe.json"], ["final", "recipe.json", "metrics.jsonl"]])
def test_a_copied_result_without_checkpoints_is_not_trained_over(copy, capsys, kept):
    for path in copy.out.iterdir():
        if path.name not in kept:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    before = contents(copy.out)
    copy.refusal(capsys)
    copy.refusal(capsys, "--overwrite")
    assert contents(copy.out) == before


def test_a_result_beside_an_unfinished_run_is_not_trained_over(tmp_path, finished, capsys):
    trial = Trial(tmp_path, finished.model).train(train__stop_at_step=1)
    shutil.copytree(finished.out / "final", trial.out / "final")
    assert "holds final" in trial.refusal(capsys) and "holds final" in trial.refusal(capsys, "--overwrite")


def test_the_users_recipe_in_the_run_folder_stays_as_it_is(tmp_path, model_of, capsys):
    trial = Trial(tmp_path, model_of("llama"), output_dir=tmp_path)
    trial.out, before = tmp_path, trial.file.read_bytes()
    trial.train(train__stop_at_step=1).train().train(1, "--overwrite", train__steps=2)
    assert trial.file.read_bytes() == before
    assert json.loads((tmp_path / "recipe.resolved.json").read_text())["train"]["steps"] == 2
    assert main(["eval", str(tmp_path)]) == 0
    assert main([str(tmp_path / "recipe.resolved.json")]) == 0
    assert "already finished" in capsys.readouterr().out


def test_a_saved_recipe_is_the_users_once_they_edit_it(tmp_path, model_of):
    trial = Trial(tmp_path, model_of("llama")).train(train__stop_at_step=1)
    saved = trial.out / "recipe.json"
    edited = write(saved, saved.read_text().replace('"stop_at_step": 1', '"stop_at_step": 2')).read_text()
    assert main([str(saved), "log.every=1"]) == 0
    assert (saved.read_text(), trial.checkpoints()) == (edited, [1, 2])


@pytest.mark.slow
def test_overwrite_removes_only_this_runs_logs(tmp_path, model_of, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    trial = Trial(tmp_path, model_of("llama"))
    with SummaryWriter(trial.out / "tensorboard") as writer:
        writer.add_scalar("accuracy", 1.0)
    write(trial.out / "wandb" / "run-20260101_000000-abcd1234" / "files" / "config.yaml")
    write(trial.out / "trace-step-2.json")
    theirs = contents(trial.out)
    trial.train(log__to=["wandb", "tensorboard"], log__profile=2)
    patterns = ("tensorboard/*", "wandb/*run-2*", "trace-*")
    assert [len(list(trial.out.glob(pattern))) for pattern in patterns] == [2, 2, 2]
    trial.train(1, "--overwrite", log__to=[])
    assert [len(list(trial.out.glob(pattern))) for pattern in patterns] == [1, 1, 1]
    assert contents(trial.out).items() >= theirs.items()


@pytest.mark.parametrize("name", ["final/model.gguf", "checkpoints/step-2/notes.txt"])
def test_overwrite_spares_what_the_user_added_to_a_result(copy, capsys, name):
    write(copy.out / name)
    before = contents(copy.out)
    assert name in copy.refusal(capsys, "--overwrite")
    assert contents(copy.out) == before


def test_pruning_spares_a_checkpoint_that_the_user_added_to(tmp_path, model_of, capsys):
    trial = Trial(tmp_path, model_of("llama"), checkpoint__every=1, checkpoint__keep=1).train(train__stop_at_step=1)
    write(trial.out / "checkpoints" / "step-1" / "scores.csv")
    assert trial.train().checkpoints() == [1, 3]
    assert capsys.readouterr().out.count("scores.csv") == 1


def test_checkpoints_on_another_disk(tmp_path, model_of, capsys):
    trial = Trial(tmp_path, model_of("llama"), checkpoint__every=1, checkpoint__keep=1)
    disk, archive = tmp_path / "disk", tmp_path / "archive"
    trial.out.mkdir()
    (trial.out / "checkpoints").symlink_to(disk)
    assert "link to nothing" in trial.refusal(capsys)
    (disk / "lost+found").mkdir(parents=True)
    trial.train(train__stop_at_step=1)
    (disk / "step-1").rename(archive)
    (disk / "step-1").symlink_to(archive)
    archived = contents(archive)
    assert trial.train().checkpoints() == [3]
    assert contents(archive) == archived

    other = Trial(tmp_path / "other", trial.model)
    other.out.mkdir()
    (other.out / "checkpoints").symlink_to(disk)
    assert "another run wrote" in other.refusal(capsys, "--overwrite")
    assert trial.train(1, "--overwrite", train__steps=2).checkpoints() == [2]
    assert sorted(path.name for path in disk.iterdir()) == ["lost+found", "step-2"]


def test_resume_from_cannot_turn_a_run_back(tmp_path, finished, copy, capsys):
    assert "new output_dir" in copy.refusal(capsys, checkpoint__resume_from=copy.out / "checkpoints/step-2")
    trial = Trial(tmp_path / "stopped", finished.model, checkpoint__every=1).train(train__stop_at_step=2)
    for place in (trial.out / "checkpoints/step-1", finished.out):
        assert "new output_dir" in trial.refusal(capsys, checkpoint__resume_from=place)
    assert trial.train(checkpoint__resume_from=trial.out).checkpoints() == [1, 2, 3]


def test_a_finished_run_says_so_without_reading_its_model(tmp_path, model_of, capsys):
    trial = Trial(tmp_path, shutil.copytree(model_of("llama"), tmp_path / "base")).train()
    shutil.rmtree(trial.model)
    trial.train()
    assert "already finished" in capsys.readouterr().out
    trial.data.write_text(trial.data.read_text() * 2)
    assert "its content has changed" in trial.refusal(capsys)


@pytest.mark.parametrize("damage", ["cut", "one bit", "no weights", "empty config", "no notes"])
def test_a_damaged_result_is_written_again(copy, finished, capsys, damage):
    weights = copy.out / "final" / "model.safetensors"
    whole = weights.read_bytes()
    {
        "cut": lambda: weights.write_bytes(whole[:-9]),
        "one bit": lambda: weights.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1])),
        "no weights": weights.unlink,
        "empty config": lambda: write(weights.with_name("config.json"), ""),
        "no notes": weights.with_name("distrain.json").unlink,
    }[damage]()
    write(weights.with_name("mine.txt"))
    copy.train(data__train=finished.data, data__eval=finished.data)
    assert "is damaged" in capsys.readouterr().out and weights.read_bytes() == whole
    assert oracle.load(weights.parent) and (copy.out / "damaged-final" / "mine.txt").exists()
    assert (copy.status()["status"], len(copy.steps())) == ("finished", 3)


def test_an_edited_config_in_the_result_is_no_damage(copy, capsys):
    config = write(copy.out / "final" / "generation_config.json", '{"temperature": 0.5, "do_sample": true}')
    copy.train()
    assert "already finished" in capsys.readouterr().out and "0.5" in config.read_text()


def test_export_into_a_folder_that_must_stay(tmp_path, finished, monkeypatch, capsys):
    """A mount point, or the working directory, cannot be replaced by a rename."""
    (tmp_path / "lost+found").mkdir()
    inode = tmp_path.stat().st_ino
    monkeypatch.chdir(tmp_path)
    assert main(["export", str(finished.out), "."]) == 0
    assert tmp_path.stat().st_ino == inode and oracle.load(Path.cwd())
    assert main(["export", str(finished.out), "."]) == 2
    assert "not an empty folder" in capsys.readouterr().err
