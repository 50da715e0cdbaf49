"""`checkpoint.mirror`, on a real S3-compatible server."""

import json
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from distrain.cli import main
from distrain.errors import UserError
from distrain.mirror import background, lease
from distrain.mirror.run_copy import RunCopy
from distrain.runtime import object_store
from distrain.runtime.object_store import Remote
from tests.support import s3
from tests.support.runs import Trial, assert_same_run

pytestmark = pytest.mark.slow

KEYS = {"train__steps": 4, "checkpoint__every": 1, "checkpoint__keep": 2, "train__eval_every": 2}


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(background, "FIRST_PAUSE_SECONDS", 0.02)


@pytest.fixture
def model(model_of):
    return model_of("llama", num_hidden_layers=1)


@pytest.fixture
def trial(tmp_path, model, bucket):
    return Trial(tmp_path / "a", model, **KEYS, checkpoint__mirror=f"{bucket.url}/runs")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, model_of):
    return Trial(tmp_path_factory.mktemp("unbroken"), model_of("llama", num_hidden_layers=1), **KEYS).train()


def local_files(run):
    files = [*run.glob("checkpoints/**/*"), *run.glob("final/**/*"), run / "metrics.jsonl"]
    return {str(path.relative_to(run)): path.read_bytes() for path in files if path.is_file()}


def copied_files(bucket):
    keys = [key for key in bucket.keys("runs/run/") if "/.writers/" not in key and not key.endswith("/status.json")]
    return {key.removeprefix("runs/run/"): bucket.get(key) for key in keys}


def with_callback(monkeypatch, callback):
    monkeypatch.setattr(s3, "callback", callback, raising=False)
    return {"callbacks": ["tests.support.s3:callback"]}


def test_a_lost_folder_goes_on_from_the_copy_and_no_file_or_log_has_the_keys(trial, bucket, unbroken, capsys):
    trial.keys["checkpoint__mirror"] = f"{bucket.url_with_keys}/runs"
    trial.train(train__stop_at_step=3)
    assert copied_files(bucket) == local_files(trial.out)
    shutil.rmtree(trial.out)
    refusal = trial.refusal(capsys, optim__lr=0.5)
    assert "optim.lr: was 0.01, is 0.5" in refusal
    assert not trial.out.exists()

    assert_same_run(trial.train(), unbroken, exactly=True)
    said = capsys.readouterr().out
    assert "step 4/4" in said and "step 1/4" not in said and "warning" not in said
    finished = local_files(trial.out)
    assert copied_files(bucket) == finished
    assert trial.status()["mirror"] == "up to date"
    written = [path.read_bytes() for path in trial.out.rglob("*") if path.is_file()]
    for content in [said.encode(), refusal.encode(), *written, *map(bucket.get, bucket.keys())]:
        assert b"secret+42" not in content and s3.KEY.encode() not in content

    shutil.rmtree(trial.out)
    trial.train()
    assert "already finished" in capsys.readouterr().out
    assert local_files(trial.out) == {name: content for name, content in finished.items() if "step-3" not in name}
    assert bucket.steps("runs/run") == [3, 4]


@pytest.mark.parametrize("damage", ["no manifest", "no shard", "a changed shard"])
def test_a_checkpoint_that_is_not_whole_is_never_resumed(trial, bucket, unbroken, capsys, damage):
    trial.train(train__stop_at_step=3)
    shutil.rmtree(trial.out)
    key = "runs/run/checkpoints/step-3/" + ("manifest.json" if "manifest" in damage else "shard-00000.safetensors")
    bucket.put(key, bucket.get(key)[:-4] + b"\1\1\1\1") if "changed" in damage else bucket.delete(key)
    assert_same_run(trial.train(), unbroken, exactly=True)
    assert f"resuming from {trial.out}/checkpoints/step-2" in capsys.readouterr().out
    assert copied_files(bucket) == local_files(trial.out)


def test_the_copy_keeps_the_best_and_the_lasting_checkpoints_across_a_restore(tmp_path, model, monkeypatch):
    """On a file system with folders. The folder that comes back last is older than the copy."""
    mirror = tmp_path / "mirror"
    keys = {
        "train__steps": 6,
        "checkpoint__keep": 1,
        "checkpoint__keep_every": 2,
        "checkpoint__mirror": mirror.as_uri(),
    }
    trial = Trial(tmp_path, model, **KEYS | keys, train__best={"metric": "score", "mode": "max"})
    trial.keys |= with_callback(monkeypatch, lambda step: {"score": float(step.number == 3)})
    shutil.copytree(trial.train(train__stop_at_step=1).out, tmp_path / "first node")
    best = trial.train(train__stop_at_step=5).saved_state(3)
    shutil.rmtree(trial.out)
    (tmp_path / "first node").rename(trial.out)

    trial.train()
    assert trial.checkpoints() == [3, 6] and [line["step"] for line in trial.steps()] == [1, 2, 3, 4, 5, 6]
    assert sorted(path.name for path in mirror.glob("run/checkpoints/*")) == [f"step-{n}" for n in (2, 3, 4, 6)]
    torch.testing.assert_close(trial.weights()["lm_head.weight"], best["weights/lm_head.weight"])
    assert (mirror / "run/final/model.safetensors").read_bytes() == (trial.out / "final/model.safetensors").read_bytes()


@pytest.mark.parametrize("mode", ["failing", "hanging"])
def test_a_store_that_goes_down_costs_no_step_and_the_same_command_completes_the_copy(
    trial, bucket, unbroken, monkeypatch, capsys, mode
):
    def go_down(step):
        bucket.server.set_mode(mode)
        if mode == "hanging":
            patch.setattr(object_store, "SILENT_SECONDS", 0.2)

    keys = with_callback(monkeypatch, go_down)
    with monkeypatch.context() as patch:
        trial.train(**keys)
    assert "is not up to date" in capsys.readouterr().out
    assert_same_run(trial, unbroken, exactly=True)
    assert trial.checkpoints() == [3, 4]
    assert (trial.status()["status"], trial.status()["mirror"]) == ("finished", "behind")

    bucket.server.set_mode("up")
    for thread in threading.enumerate():
        if thread.name in ("distrain-mirror", "distrain-store"):
            thread.join(30)
    monkeypatch.setattr(lease, "_CLOCK_ERROR_SECONDS", 0)  # this process could not release its lease, and lives on
    trial.train(**keys)
    assert copied_files(bucket) == local_files(trial.out) and trial.status()["mirror"] == "up to date"


def test_an_outage_holds_up_only_a_start_that_has_no_checkpoint(trial, bucket, monkeypatch, capsys):
    bucket.server.set_mode("failing")
    assert main(trial.words()) == 1
    assert "It may hold the run to go on from" in capsys.readouterr().err
    trial.train(train__stop_at_step=1, checkpoint__mirror=None)
    trial.train(**with_callback(monkeypatch, lambda step: bucket.server.set_mode("up")))
    assert "The run starts, and it is tried again" in capsys.readouterr().out
    assert copied_files(bucket) == local_files(trial.out)


def test_only_its_own_run_may_write_to_a_copy(trial, tmp_path, model, bucket, capsys):
    assert "bucket exists" in trial.refusal(capsys, checkpoint__mirror="s3://no-such-bucket/runs")
    assert "Protocol not known" in trial.refusal(capsys, checkpoint__mirror="s4://bucket")
    assert "in output_dir" in trial.refusal(capsys, checkpoint__mirror=trial.folder)
    bucket.put("runs/run/final/mine.txt", b"")
    assert "final/mine.txt, which no distrain run wrote" in trial.refusal(capsys)
    bucket.delete("runs/run/final/mine.txt")

    first = local_files(trial.train(train__steps=2).out)
    other = Trial(tmp_path / "b", model, **trial.keys).train(train__stop_at_step=1, checkpoint__mirror=None)
    for flags in [(), ("--overwrite",)]:
        assert "the copy of another run" in other.refusal(capsys, *flags)
    assert copied_files(bucket) == first

    bucket.put("runs/run/final/mine.txt", b"")
    trial.train(1, "--overwrite", optim__lr=0.5, train__stop_at_step=1)
    assert copied_files(bucket) == local_files(trial.out) | {"final/mine.txt": b""}


def test_a_result_whose_checkpoints_were_removed_is_not_replaced(tmp_path, model, capsys):
    trial = Trial(tmp_path / "a", model, train__steps=1, checkpoint__mirror=tmp_path / "store").train()
    copy = tmp_path / "store" / "run"
    shutil.rmtree(copy / "checkpoints")
    result = local_files(copy)
    other = Trial(tmp_path / "b", model, **trial.keys)
    assert "no checkpoint to go on from" in other.refusal(capsys) and local_files(copy) == result
    assert "must be a local path" in other.refusal(
        capsys, checkpoint__mirror=None, checkpoint__resume_from=f"file://{copy}"
    )
    assert "NotADirectoryError" in other.refusal(capsys, checkpoint__mirror=other.data)
    assert local_files(trial.train().out) == local_files(copy)


def test_the_first_copy_of_a_finished_run_may_be_cut_short(tmp_path, model, monkeypatch):
    def fail(*_):
        raise object_store.StoreError("it is down")

    trial = Trial(tmp_path / "a", model, train__steps=1).train()
    with monkeypatch.context() as patch:
        patch.setattr(RunCopy, "write_manifest", fail)
        assert trial.train(checkpoint__mirror=tmp_path / "store").status()["mirror"] == "behind"
    trial.train(checkpoint__mirror=tmp_path / "store")
    assert local_files(tmp_path / "store" / "run") == local_files(trial.out)
    assert json.loads((tmp_path / "store" / "run" / "status.json").read_text())["status"] == "finished"


def test_a_requeued_job_that_lost_its_folder_does_not_overwrite_its_copy(trial, monkeypatch, capsys):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    run_id = trial.train(1, "--overwrite", train__stop_at_step=1).status()["run_id"]
    shutil.rmtree(trial.out)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert trial.train(1, "--overwrite", train__stop_at_step=2).status()["run_id"] == run_id


def test_a_killed_run_leaves_no_lock(trial, tmp_path, model, bucket):
    trial.keys |= {"train__steps": 100_000, "checkpoint__keep": 1}
    ranks = trial.start(2)
    ranks.wait_until(lambda: time.sleep(0.2) or bucket.steps("runs/run"))
    ranks.signal(signal.SIGKILL)
    ranks.kill()
    step = bucket.steps("runs/run")[-1]
    (holder,) = bucket.keys("runs/run/.writers/")
    assert not json.loads(bucket.get(holder))["is_released"]

    elsewhere = Trial(tmp_path / "b", model, **trial.keys).train(train__stop_at_step=step + 2)
    assert [line["step"] for line in elsewhere.steps()] == list(range(1, step + 3))
    assert elsewhere.status()["run_id"] == trial.status()["run_id"]


def test_a_lease_is_kept_while_it_is_renewed_and_lost_for_good_once_it_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.5)
    first, second = (lease.Lease(Remote(str(tmp_path))) for _ in range(2))
    first.take()
    with pytest.raises(UserError, match="Another run is writing to"):
        second.take()
    with first._writing:  # as a suspended process, or one that is cut off from the store
        second.take()
    with pytest.raises(UserError, match="Another start has taken"):
        first.confirm()
    second.confirm()
    second.release()


def test_of_starts_that_come_at_once_exactly_one_gets_the_lease(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 1)
    leases = [lease.Lease(Remote(str(tmp_path))) for _ in range(3)]
    with ThreadPoolExecutor(len(leases)) as pool:
        outcomes = [future.exception() for future in [pool.submit(each.take) for each in leases]]
    assert sorted(type(outcome).__name__ for outcome in outcomes) == ["NoneType", "UserError", "UserError"]
    for each in leases:
        each.release()
