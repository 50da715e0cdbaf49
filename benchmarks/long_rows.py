"""The memory of long rows, counted on fake tensors as in `benchmarks.simulate`.

    python -m benchmarks.long_rows fit            Qwen3-8B on H100s, with the layout that `auto` picks
    python -m benchmarks.long_rows activations    what each key saves on a Qwen3-0.6B shape and a row of 32,768 tokens

It fails if a run does not fit, if `plan` is more than 10% off, or if the keys do not halve the activations.
"""

import argparse
import sys

from benchmarks.gpu_report.long_rows import SETTINGS
from benchmarks.shapes import QWEN3_0_6B, SHAPES
from benchmarks.simulate import METHODS, TOLERANCE, layout_words, simulate
from tests import emulator

_H100_LIMIT_GIB = 0.9 * 79.1 - 1.5  # without CUDA's and NCCL's own
_CASES = [("LoRA", 1, 262_144), ("LoRA", 8, 1_048_576), ("full", 8, 262_144)]


def fit() -> bool:
    print("| method | GPUs | row | layout | GiB planned | GiB counted | difference |\n" + "| --- " * 7 + "|")
    passed = True
    for method, ranks, row in _CASES:
        found = simulate(SHAPES["Qwen3-8B"], ranks, [*METHODS[method], f"data.max_length={row}"])
        sizes = f"{found.planned:.1f} | {found.counted:.1f} | {found.error:+.1%}"
        print(f"| {method} | {ranks} | {row:,} | {layout_words(found.layout)} | {sizes} |", flush=True)
        passed &= abs(found.error) <= TOLERANCE and found.counted <= _H100_LIMIT_GIB
    return passed


def activations() -> bool:
    print("| setting | GiB above the weights, gradients and optimizer state | `plan`'s total |\n" + "| --- " * 3 + "|")
    sizes = []
    for name, keys in SETTINGS.items():
        found = simulate(QWEN3_0_6B, 1, ["data.max_length=32768", *(f"layout.{k}={v}" for k, v in keys.items())])
        sizes.append(found.counted - found.at_rest)
        print(f"| {name} | {sizes[-1]:.2f} | {found.error:+.1%} |", flush=True)
    return sizes[-1] <= sizes[0] / 2


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=["fit", "activations"])
    table = parser.parse_args().table
    emulator.restart_unless_on_a_gpu()
    sys.exit(not {"fit": fit, "activations": activations}[table]())
