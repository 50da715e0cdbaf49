"""The curves as a picture: a panel for each metric, and heat maps of expert load and of the layers' gradients."""

import io
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import TwoSlopeNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from distrain.commands.plot.axes import positions
from distrain.commands.plot.curves import Curves, ExpertLoad

PANELS = {
    "reward": "Reward (dots: held out)",
    "loss": "Training loss",
    "eval_loss": "Evaluation loss",
    "mtp_loss": "Multi-token prediction loss",
    "reward_accuracy": "Reward accuracy (dots: held out)",
    "reward_margin": "Reward margin (dots: held out)",
    "kl": "KL from the teacher or reference (dots: held out)",
    "completion_tokens": "Tokens in a sample (dots: held out)",
    "tied_groups": "Share of groups that tie",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm",
    "tokens_per_s": "Tokens per second",
}
_NOISY = {"loss", "mtp_loss", "grad_norm", "tokens_per_s", "reward_accuracy", "reward_margin", "kl"}
_NOISY |= {"reward", "completion_tokens", "tied_groups"}
_LAYER_NAMES = 12  # on a panel's axis
_SPIKE = 4  # times the median gradient norm
_STYLE = {
    "text.parse_math": False,  # a $ in a run's name is a $
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "font.size": 9,
}


@dataclass(frozen=True)
class _Placed:
    """A run with its colour, and with each step's place on the horizontal axis."""

    run: Curves
    colour: tuple[float, float, float, float]
    places: dict[int, float]

    def series(self, key: str) -> tuple[list[float], list[float]]:
        steps, values = self.run.series(key)
        return [self.places[step] for step in steps], values


def picture(runs: Sequence[Curves], file_format: str, axis: str = "step") -> bytes:
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        content = io.BytesIO()
        draw(runs, axis).savefig(content, format=file_format, dpi=130)
    return content.getvalue()


def draw(runs: Sequence[Curves], axis: str = "step") -> Figure:
    placed = [_Placed(run, _colour(index), positions(run, axis, runs)) for index, run in enumerate(runs)]
    painters = [*_curve_painters(placed, axis), *_heat_map_painters(placed, axis)]
    count = len(painters)
    columns = {4: 2, 7: 4, 8: 4}.get(count, min(count, 3))  # leaves few holes
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(4 * columns, 2.9 * rows + 0.3), layout="constrained")
    for position, paint in enumerate(painters, 1):
        paint(figure.add_subplot(rows, columns, position))
    lines = [Line2D([], [], color=each.colour) for each in placed]
    figure.legend(lines, [run.name for run in runs], loc="outside upper left", ncols=columns, frameon=False)
    return figure


def _curve_painters(placed: Sequence[_Placed], axis: str) -> Iterator[Callable[[Axes], None]]:
    runs = [each.run for each in placed]
    keys = [key for key in PANELS if key == "loss" or any(run.series(key)[0] for run in runs)]
    more = {run.best_metric for run in runs if run.best_metric} | {
        key for run in runs for key in run.keys_under("eval/")
    }
    for key in keys + sorted(more - {*keys, *(f"eval_{key}" for key in keys)}):
        yield partial(_draw_metric, key=key, placed=placed, axis=axis)
        if key == "loss" and any(run.keys_under("loss/") for run in runs):
            yield partial(_draw_loss_by_source, placed=placed, axis=axis)


def _heat_map_painters(placed: Sequence[_Placed], axis: str) -> Iterator[Callable[[Axes], None]]:
    for each in placed:
        of_run = f": {each.run.name}" if len(placed) > 1 else ""
        if each.run.expert_load:
            yield partial(_draw_load, load=each.run.expert_load, title=f"Expert load{of_run}")
        if each.run.keys_under("grad_norm/"):
            yield partial(_draw_layers, placed=each, axis=axis, title=f"Gradient norm by layer{of_run}")


def _colour(index: int) -> tuple[float, float, float, float]:
    """Ten strong colours, then their pale twins."""
    return matplotlib.colormaps["tab20"]((2 * index + index // 10) % 20)


def _draw_metric(panel: Axes, key: str, placed: Sequence[_Placed], axis: str) -> None:
    for index, each in enumerate(placed):
        _draw_curve(panel, key, each)
        run = each.run
        if run.best and (key in ("eval_loss", run.best_metric) or f"eval_{key}" == run.best_metric != "eval_loss"):
            step = run.best["step"]
            panel.axvline(place := each.places.get(step, step), color=each.colour, linestyle=":", linewidth=1)
            panel.text(
                place, 0.98 - 0.07 * index, f" best: step {step}", transform=panel.get_xaxis_transform(), va="top"
            )
    if key == "eval_loss":
        _draw_named_sources(panel, placed)
    if key == "grad_norm":
        _name_the_highest_spike(panel, placed)
    _label(panel, PANELS.get(key, key), axis, placed)
    if key in ("lr", "grad_norm", "tokens_per_s"):
        panel.set_ylim(bottom=0)
        panel.ticklabel_format(axis="y", scilimits=(-2, 6))


def _draw_curve(panel: Axes, key: str, placed: _Placed) -> None:
    places, values = placed.series(key)
    window = len(places) // 50 if key in _NOISY else 0
    if window > 1:
        panel.plot(places, values, color=placed.colour, alpha=0.25, linewidth=0.7)
        panel.plot(_running_mean(places, window), _running_mean(values, window), color=placed.colour)
    else:
        panel.plot(places, values, color=placed.colour, marker="o" if len(places) < 30 else None, markersize=3)
    if key != "loss":
        panel.plot(*placed.series(f"eval_{key}"), "o", color=placed.colour, markersize=5, markeredgecolor="black")


def _name_the_highest_spike(panel: Axes, placed: Sequence[_Placed]) -> None:
    """By the run's own step, as `distrain data --step` takes it."""
    for each in placed:
        steps, norms = each.run.series("grad_norm")
        if norms and max(norms) > _SPIKE * np.median(norms):
            step = steps[int(np.argmax(norms))]
            panel.annotate(f" step {step}", (each.places[step], max(norms)), color=each.colour, va="top")


def _label(panel: Axes, title: str, axis: str, placed: Sequence[_Placed]) -> None:
    panel.set(title=title, xlabel="FLOPs" if axis == "flops" else axis)
    panel.set_xlim(left=min(min(each.places.values()) for each in placed))
    panel.grid(alpha=0.25)
    panel.xaxis.set_major_locator(MaxNLocator(6, integer=axis != "hours", steps=[1, 2, 5, 10]))
    if axis != "hours":
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))


def _running_mean(values: Sequence[float], window: int) -> np.ndarray:
    sums = np.cumsum([0.0, *values])
    return (sums[window:] - sums[:-window]) / window


def _draw_named_sources(panel: Axes, placed: Sequence[_Placed]) -> None:
    keys = sorted({key for each in placed for key in each.run.keys_under("eval_loss/")})
    dashes = [dash for dash, _ in zip(itertools.cycle(["--", ":", "-.", (0, (8, 2))]), keys, strict=False)]
    for key, dash in zip(keys, dashes, strict=True):
        for each in placed:
            panel.plot(*each.series(key), color=each.colour, linestyle=dash, linewidth=1, marker=".", markersize=2)
    if keys:
        lines = [Line2D([], [], color="gray", linestyle=dash) for dash in dashes]  # type: ignore[arg-type]
        panel.legend(lines, [key.removeprefix("eval_loss/") for key in keys], frameon=False)


def _draw_loss_by_source(panel: Axes, placed: Sequence[_Placed], axis: str) -> None:
    """Each source has a colour and no running mean, so that a spike shows whose it is."""
    keys = sorted({key for each in placed for key in each.run.keys_under("loss/")})
    colours = [_colour(len(placed) + index) for index in range(len(keys))]
    for key, colour in zip(keys, colours, strict=True):
        for each, dash in zip(placed, itertools.cycle(["-", "--", ":", "-."])):
            panel.plot(*each.series(key), color=colour, linestyle=dash, linewidth=0.7)
    lines = [Line2D([], [], color=colour) for colour in colours]
    panel.legend(lines, [key.removeprefix("loss/") for key in keys], frameon=False)
    _label(panel, "Training loss by source", axis, placed)


def _draw_layers(panel: Axes, placed: _Placed, axis: str, title: str) -> None:
    """Each layer's gradient norm over its own median, so that the layer in which a spike is largest stands out."""
    keys, by_step = placed.run.keys_under("grad_norm/"), placed.run.by_step
    steps = [step for step, scalars in by_step.items() if keys[0] in scalars]
    norms = np.array([[by_step[step].get(key, math.nan) for step in steps] for key in keys])
    ratios = norms / np.nanmedian(norms, axis=1, keepdims=True).clip(min=1e-30)
    edges = [placed.places[min(placed.places)], *(placed.places[step] for step in steps)]
    most = max(2, float(np.nanmax(ratios)))
    mesh = panel.pcolormesh(
        edges, np.arange(len(keys) + 1) - 0.5, ratios, cmap="Reds", vmin=1, vmax=most, rasterized=True
    )
    panel.figure.colorbar(mesh, ax=panel, label="times the layer's median")
    shown = range(0, len(keys), math.ceil(len(keys) / _LAYER_NAMES))
    panel.set_yticks(shown, [keys[index].removeprefix("grad_norm/") for index in shown])
    _label(panel, title, axis, [placed])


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
