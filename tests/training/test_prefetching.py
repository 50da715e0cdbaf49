"""The next step's rows are read during this step, and nothing else changes for it."""

import gc

from distrain.engines.ddp import DdpEngine
from distrain.errors import UserError
from distrain.training.batch_loader import BatchLoader
from tests.support.runs import Trial


def test_rows_are_read_before_the_update_and_exchanged_after_it(tmp_path, model_of, monkeypatch):
    events, frozen = [], gc.get_freeze_count()

    def note(owner, name):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: events.append((name, gc.get_freeze_count())) or method(*args))

    for owner, name in ((BatchLoader, "read"), (BatchLoader, "exchange"), (DdpEngine, "update")):
        note(owner, name)
    Trial(tmp_path, model_of("llama"), data__eval=None).train()
    assert " ".join(name for name, _ in events) == "read exchange read update exchange read update exchange update"
    assert all(count > frozen >= gc.get_freeze_count() for _, count in events)


def test_a_row_that_cannot_be_read_fails_its_own_step(tmp_path, model_of, monkeypatch, capsys):
    read, reads = BatchLoader.read, []

    def read_two_steps(*args):
        reads.append(args)
        if len(reads) > 2:
            raise UserError("a bad row")
        return read(*args)

    monkeypatch.setattr(BatchLoader, "read", read_two_steps)
    trial = Trial(tmp_path, model_of("llama"), data__eval=None, checkpoint__every=2)
    assert "a bad row" in trial.refusal(capsys)
    assert (len(trial.steps()), trial.checkpoints()) == (2, [2])
