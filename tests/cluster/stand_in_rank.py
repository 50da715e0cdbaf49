"""Takes the place of `python -m distrain RECIPE` in tests of the batch script alone, and starts in an instant.

Each start takes its turn from the file `turns`. `fail` and `finish_at_once` end by themselves. The others wait for a
signal and then `finish`, reach `stop_at_step`, `train` one step further, or `stall` where they were.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

if sys.argv[2] != "distrain":
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])

STOPS = {signal.SIGUSR1, signal.SIGTERM}
signal.pthread_sigmask(signal.SIG_BLOCK, STOPS)
start = int(os.environ.get("SLURM_RESTART_COUNT", 0))
turn = Path("turns").read_text().split()[start]
output_dir = Path(json.loads(Path(sys.argv[3]).read_text())["output_dir"])


def say(**status):
    if os.environ["SLURM_PROCID"] == "0":
        (output_dir / "status.json").write_text(json.dumps({"setup": {"step": 99}, **status}, indent=2))


Path(f"started-{start}-{os.environ['SLURM_PROCID']}").touch()
if turn == "fail":
    say(status="failed", step=0)
    sys.exit(1)
if turn == "finish_at_once":
    say(status="finished", step=9)
    sys.exit(0)
stopped_by = signal.Signals(signal.sigwait(STOPS)).name
time.sleep(0.5)  # a save takes time, and the script has to wait for it
if turn == "finish":
    say(status="finished", step=9)
else:
    step = 0 if turn == "stall" else start + 1
    say(status="stopped", step=step, stopped_by="train.stop_at_step" if turn == "stop_at_step" else stopped_by)
