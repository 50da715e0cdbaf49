"""The curves as a picture: a panel for each metric, and a heat map of expert load for each MoE run."""

import io
import itertools
import math
from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import TwoSlopeNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from distrain.commands.plot.curves import Curves, ExpertLoad

PANELS = {
    "loss": "Training loss",
    "eval_loss": "Evaluation loss",
    "reward_accuracy": "Reward accuracy (dots: held out)",
    "reward_margin": "Reward margin (dots: held out)",
    "kl": "KL from the teacher (dots: held out)",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm",
    "tokens_per_s": "Tokens per second",
}
_NOISY = {"loss", "grad_norm", "tokens_per_s", "reward_accuracy", "reward_margin", "kl"}
_STYLE = {
    "text.parse_math": False,  # a $ in a run's name is a $
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "font.size": 9,
}


def picture(runs: Sequence[Curves], file_format: str) -> bytes:
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        content = io.BytesIO()
        draw(runs).savefig(content, format=file_format, dpi=130)
    return content.getvalue()


def draw(runs: Sequence[Curves]) -> Figure:
    keys = [key for key in PANELS if key == "loss" or any(run.series(key)[0] for run in runs)]
    keys += sorted({run.best_metric for run in runs if run.best_metric} - {*keys, *(f"eval_{key}" for key in keys)})
    loads = [(run.name, run.expert_load) for run in runs if run.expert_load]
    count = len(keys) + len(loads)
    columns = {4: 2, 7: 4, 8: 4}.get(count, min(count, 3))  # leaves few holes
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(4 * columns, 2.9 * rows + 0.3), layout="constrained")
    panels = (figure.add_subplot(rows, columns, position + 1) for position in range(count))
    for key in keys:
        _draw_metric(next(panels), key, runs)
    for name, load in loads:
        _draw_load(next(panels), load, "Expert load" if len(runs) == 1 else f"Expert load: {name}")
    lines = [Line2D([], [], color=_colour(index)) for index in range(len(runs))]
    figure.legend(lines, [run.name for run in runs], loc="outside upper left", ncols=columns, frameon=False)
    return figure


def _colour(index: int) -> tuple[float, float, float, float]:
    """Ten strong colours, then their pale twins."""
    return matplotlib.colormaps["tab20"]((2 * index + index // 10) % 20)


def _draw_metric(panel: Axes, key: str, runs: Sequence[Curves]) -> None:
    for index, run in enumerate(runs):
        steps, values = run.series(key)
        window = len(steps) // 50 if key in _NOISY else 0
        if window > 1:
            panel.plot(steps, values, color=_colour(index), alpha=0.25, linewidth=0.7)
            panel.plot(_running_mean(steps, window), _running_mean(values, window), color=_colour(index))
        else:
            panel.plot(steps, values, color=_colour(index), marker="o" if len(steps) < 30 else None, markersize=3)
        if key != "loss":
            panel.plot(*run.series(f"eval_{key}"), "o", color=_colour(index), markersize=5, markeredgecolor="black")
        if run.best and (key in ("eval_loss", run.best_metric) or f"eval_{key}" == run.best_metric != "eval_loss"):
            panel.axvline(step := run.best["step"], color=_colour(index), linestyle=":", linewidth=1)
            panel.text(
                step, 0.98 - 0.07 * index, f" best: step {step}", transform=panel.get_xaxis_transform(), va="top"
            )
    if key == "eval_loss":
        _draw_named_sources(panel, runs)
    panel.set(title=PANELS.get(key, key), xlabel="step")
    panel.set_xlim(left=0)
    panel.grid(alpha=0.25)
    panel.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    panel.xaxis.set_major_formatter(EngFormatter(sep=""))
    if key in ("lr", "grad_norm", "tokens_per_s"):
        panel.set_ylim(bottom=0)
        panel.ticklabel_format(axis="y", scilimits=(-2, 6))


def _running_mean(values: Sequence[float], window: int) -> np.ndarray:
    sums = np.cumsum([0.0, *values])
    return (sums[window:] - sums[:-window]) / window


def _draw_named_sources(panel: Axes, runs: Sequence[Curves]) -> None:
    keys = sorted({key for run in runs for at in run.by_step.values() for key in at if key.startswith("eval_loss/")})
    dashes = [dash for dash, _ in zip(itertools.cycle(["--", ":", "-.", (0, (8, 2))]), keys, strict=False)]
    for key, dash in zip(keys, dashes, strict=True):
        for index, run in enumerate(runs):
            panel.plot(*run.series(key), color=_colour(index), linestyle=dash, linewidth=1, marker=".", markersize=2)
    if keys:
        lines = [Line2D([], [], color="gray", linestyle=dash) for dash in dashes]  # type: ignore[arg-type]
        panel.legend(lines, [key.removeprefix("eval_loss/") for key in keys], frameon=False)


def _draw_load(panel: Axes, load: ExpertLoad, title: str) -> None:
    """White is an even share, blue an idle expert and red a busy one."""
    shares = np.array(list(itertools.zip_longest(*load.by_layer, fillvalue=np.nan))).T
    scale = TwoSlopeNorm(vmin=0, vcenter=1, vmax=max(2, float(np.nanmax(shares))))
    image = panel.imshow(shares, cmap="RdBu_r", norm=scale, aspect="auto", interpolation="nearest")
    panel.figure.colorbar(image, ax=panel, label="share of tokens (1 is even)")
    first, last = load.first_step, load.last_step
    steps = f"steps {first}-{last}" if first < last else f"step {last}"
    panel.set(title=title, xlabel=f"expert ({steps})", ylabel="MoE layer")
    for axis in (panel.xaxis, panel.yaxis):
        axis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
