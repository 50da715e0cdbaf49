import csv
import json
import re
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
        (["good", "--x", "flops"], "no flops at step 1"),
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


def write_branched_runs():
    def lines(steps, tokens):
        figures = {"lr": 0.1, "tokens": tokens, "flops": 10 * tokens, "step_time": 1800}
        return [{"step": step, "loss": 4 - tokens / 100, "loss/code": 1.0, **figures} for step in steps]

    def origin(run, step):
        return {
            "origin": {"path": str(Path(run, "checkpoints", f"step-{step}").absolute()), "run_id": run, "step": step}
        }

    evaluations = [{"step": step, "eval_loss": loss, "eval/task/acc": 1 / loss} for step, loss in ((2, 2.0), (3, 4.0))]
    runs = {
        "root": (lines([1, 2, 3], 100) + evaluations, {}, 0.1),
        "annealed": (lines([1, 2], 50), origin("root", 2), 0.01),  # its schedule was restarted
        "longer": (lines([2, 3], 10), origin("annealed", 1), 0.01),
    }
    for name, (metrics, extra, lr) in runs.items():
        status = {"status": "finished", "step": 3, "steps": 3, "run_id": name, "setup": {}} | extra
        (write_run(name, metrics) / "status.json").write_text(json.dumps(status))
        recipe = {"output_dir": name, "seed": 1, "optim": {"lr": lr}, "slurm": {"setup": [f"export KEY={name}"]}}
        Path(name, "recipe.json").write_text(json.dumps(recipe))


@pytest.mark.parametrize(
    ("axis", "places"), [("step", [2, 3]), ("tokens", [260, 270]), ("flops", [2600, 2700]), ("hours", [2, 2.5])]
)
def test_a_branch_of_a_branch_is_drawn_from_its_branch_point(distrain, axis, places):
    from distrain.commands.plot.picture import draw

    write_branched_runs()
    assert draw(read_runs([Path("longer")]), axis).axes[0].lines[0].get_xdata().tolist() == places
    beside_its_root = draw(read_runs([Path("longer"), Path("root")]), axis).axes[0].lines[0].get_xdata().tolist()
    assert beside_its_root == ([4, 5] if axis == "step" else places)
    distrain("plot", "longer", "--x", axis, "-o", "all.csv")
    assert [float(row["x"]) for row in csv.DictReader(Path("all.csv").read_text().splitlines())] == places


def test_a_branch_whose_origin_is_gone_begins_at_its_own_count_of_tokens(distrain):
    write_branched_runs()
    Path("root", "metrics.jsonl").unlink()
    Path("annealed", "metrics.jsonl").write_text('{"step": 3, "loss": 1, "tokens": 50, "total_tokens": 250}\n')
    distrain("plot", "annealed", "--x", "tokens", "-o", "all.csv")
    assert [float(row["x"]) for row in csv.DictReader(Path("all.csv").read_text().splitlines())] == [250]


def test_several_runs_end_with_their_differences_and_results(distrain):
    write_branched_runs()
    printed = distrain("plot", "root", "annealed", "-o", "all.csv").out
    rows = [re.split(r"  +", line) for line in printed.splitlines()[2:]]
    assert rows[:2] == [["", "root", "annealed"], ["optim.lr", "0.1", "0.01"]]
    assert rows[-4:] == [
        ["last eval_loss", "4.0000 (step 3)", "-"],
        ["best eval_loss", "2.0000 (step 2)", "-"],
        ["last eval/task/acc", "0.2500 (step 3)", "-"],
        ["best eval/task/acc", "0.5000 (step 2)", "-"],
    ]
    assert "KEY" not in printed


def test_sources_layers_and_tasks_get_panels(workdir):
    from distrain.commands.plot.picture import draw

    norms = [{"grad_norm/layers.0": 1.0, "grad_norm/layers.1": norm} for norm in (2.0, 8.0, 2.0)]
    lines = [{"step": step, "loss": 1.0, "loss/web": step, **of_step} for step, of_step in enumerate(norms, 1)]
    figure = draw(read_runs([write_run("run", [*lines, {"step": 3, "eval/task/acc": 0.5}])]))
    panels = {panel.get_title("left") or panel.get_title(): panel for panel in figure.axes}
    assert panels["Training loss by source"].lines[0].get_ydata().tolist() == [1, 2, 3]
    assert panels["Gradient norm by layer"].collections[0].get_array().tolist() == [[1, 1, 1], [1, 4, 1]]
    assert panels["eval/task/acc"].lines[0].get_xydata().tolist() == [[3, 0.5]]
