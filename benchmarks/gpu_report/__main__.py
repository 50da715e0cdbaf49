"""Checks distrain on this machine's GPU and times it beside Trainer, within a time limit and with no network.

    python -m benchmarks.gpu_report [PART ...] [--minutes 9] [--out gpu-report] [--list]

Parts run in order of value, each in a process of its own. A second call goes on with those not yet reached.
A PART is a name or its beginning, such as `engines` or `speed/dense-1b`; parts that are named run again. Without a GPU,
or on the emulated one, this is a rehearsal at tiny sizes. The exit status is 1 if a part failed or timed out.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

from distrain.runtime.environment import prepare_environment

_SECONDS_TO_WRAP_UP = 3


def main() -> int:
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--minutes", type=float, default=9, help="default: 9")
    parser.add_argument("--out", type=Path, default=Path("gpu-report"), help="for results and logs (gpu-report)")
    parser.add_argument("--list", action="store_true", help="print the parts, and run none")
    args = parser.parse_args()
    prepare_environment()
    # The last lets torch count GPUs without starting CUDA, which would not survive a fork.
    os.environ.update(HF_HUB_OFFLINE="1", WANDB_MODE="disabled", PYTORCH_NVML_BASED_CUDA_CHECK="1")
    os.environ.setdefault("USE_HUB_KERNELS", "NO")  # or the peers' `from_pretrained` fails for want of a download
    from benchmarks.gpu_report import parts, runner, table

    everything = parts.all_parts()
    if unknown := [word for word in args.parts if not any(part.name.startswith(word) for part in everything)]:
        parser.error(f"no part begins with {unknown[0]}; --list prints them")
    chosen = [part for part in everything if part.name.startswith(tuple(args.parts) or "")]
    if args.list:
        print(*(part.name for part in chosen), sep="\n")
        return 0
    report = runner.Report(args.out)
    with tempfile.TemporaryDirectory() as scratch:
        end = started + 60 * args.minutes - _SECONDS_TO_WRAP_UP
        report.run([part for part in chosen if args.parts or not report.result(part)], Path(scratch), end)
    text = table.markdown(report, everything)
    (args.out / "report.md").write_text(text)
    print(f"\n{text}\nThis table, and each part's result and log, are in {args.out}.")
    return int(any(table.has_failed(part, report.result(part)) for part in chosen))


if __name__ == "__main__":
    sys.exit(main())
