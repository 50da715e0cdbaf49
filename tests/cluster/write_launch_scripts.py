"""Run `python -m tests.cluster.write_launch_scripts` after a change to distrain/slurm."""

from distrain.runtime.bundled import bundled
from distrain.slurm.script import editable_scripts

if __name__ == "__main__":
    for name, text in editable_scripts().items():
        (bundled("launch") / name).write_text(text)
