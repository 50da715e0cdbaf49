"""The benchmark of a step's overhead goes through the trainer's own parts, and must follow them."""

from benchmarks.overhead import seconds_in_the_engine
from distrain import load_recipe
from tests.support.runs import Trial


def test_it_times_each_step_of_a_whole_run(tmp_path, model_of):
    trial = Trial(tmp_path, model_of("llama"))
    assert len(seconds_in_the_engine(load_recipe(trial.file))) == len(trial.steps()) == 3
    assert trial.status()["status"] == "finished"
