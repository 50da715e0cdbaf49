import csv
import json
from pathlib import Path

import pytest

from distrain.commands.plot.curves import read_runs

LINES = [
    {"step": 1, "loss": 3.0, "grad_norm": 2.0, "lr": 0.1, "tokens_per_s": 900.0, "expert_load": [[0.0, 2.0], [1, 1]]},
    {"step": 2, "loss": None, "grad_norm": None, "lr": 0.2, "tokens_per_s": 950.0, "skipped": True},
    {"step": 3, "loss": 2.0, "grad_norm": 1.0, "lr": 0.1, "tokens_per_s": 990.0, "expert_load": [[1.0, 1.0], [1, 1]]},
    {"step": 3, "eval_loss": 2.5, "eval_loss/code": 2.25},
]


def write_run(name, lines=LINES, end=""):
    Path(name).mkdir(parents=True)
    Path(name, "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + end)
    return Path(name)


def test_the_picture_has_every_panel_with_the_runs_values(workdir):
    from distrain.commands.plot.picture import draw

    runs = read_runs([write_run("moe/run"), write_run("dense/run", [{"step": 1, "loss": 4.0}])])
    figure = draw(runs)
    panels = {panel.get_title("left") or panel.get_title(): panel for panel in figure.axes}
    assert {"Evaluation loss", "Learning rate", "Gradient norm", "Tokens per second"} < set(panels)
    assert [line.get_xydata().tolist() for line in panels["Training loss"].lines] == [[[1, 3], [3, 2]], [[1, 4]]]
    assert panels["Expert load: moe/run"].images[0].get_array().tolist() == [[0.5, 1.5], [1, 1]]
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["moe/run", "dense/run"]


def test_a_live_run_with_an_awkward_name_is_drawn(distrain):
    write_run(r"_$\frac$", [{"step": step, "loss": 1 / step} for step in range(1, 300)], end='{"step": 300, "lo')
    assert distrain("plot", r"_$\frac$").status == 0
    assert Path("plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_table_has_a_row_a_step_and_names_stay_text(distrain):
    distrain("plot", write_run("=1+1"), write_run("1e-4"), write_run("plain"), "-o", "out/all.csv")
    rows = list(csv.DictReader(Path("out/all.csv").read_text().splitlines()))
    assert [row["run"] for row in rows[::3]] == ["'=1+1", "'1e-4", "plain"]
    assert [(row["step"], row["loss"], row["eval_loss/code"]) for row in rows[:3]] == [
        ("1", "3.0", ""),
        ("2", "", ""),
        ("3", "2.0", "2.25"),
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["nowhere"], "There is no nowhere"),
        (["empty"], "no step yet"),
        (["broken"], "line 5"),
        (["good", "-o", "plot.docx"], ".png"),
        (["good", "-o", "good/metrics.jsonl/plot.csv"], "Cannot write"),
    ],
)
def test_refusals(distrain, words, message):
    write_run("good")
    write_run("empty", [])
    write_run("broken", end="oops\n")
    refused = distrain("plot", *words)
    assert refused.status == 2 and message in refused.err
