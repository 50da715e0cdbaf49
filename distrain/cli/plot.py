"""`distrain plot`: the curves and expert load of one or several runs, or their table."""

import argparse
from pathlib import Path

from distrain.commands.plot.axes import AXES
from distrain.commands.plot.comparison import comparison
from distrain.commands.plot.curves import read_runs
from distrain.commands.plot.table import table
from distrain.errors import UserError
from distrain.runtime.local_paths import refuse_url

FORMATS = ("png", "svg", "pdf", "jpg", "jpeg", "csv")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run's output_dir, or its metrics.jsonl")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("plot.png"),
        metavar="FILE",
        help="a .png, .svg, .pdf or .jpg picture, or a .csv table (default: plot.png)",
    )
    parser.add_argument("--x", choices=AXES, type=str.lower, help="the horizontal axis (default: step)")


def run(args: argparse.Namespace) -> None:
    refuse_url(args.output)
    file_format = args.output.suffix.lower().removeprefix(".")
    if file_format not in FORMATS:
        raise UserError(f"Cannot tell what to write into {args.output}. End its name in .{', .'.join(FORMATS)}.")
    runs = read_runs(args.runs)
    if file_format == "csv":
        content = table(runs, args.x)
    else:
        from distrain.commands.plot.picture import picture

        content = picture(runs, file_format, args.x or "step")
    try:
        args.output.parent.mkdir(parents=True, exist_ok=True)
        args.output.write_bytes(content)
    except OSError as error:
        raise UserError(f"Cannot write {args.output}: {error.strerror}. Name another file with -o.") from error
    print(f"Wrote {args.output}")
    if len(runs) > 1:
        print(f"\n{comparison(runs)}")
