"""Shows that memory does not grow with the number of images.

    python -m benchmarks.image_scale [COUNT ...]

Each line is a process of its own, which tokenizes that many rows and trains a tiny random model on all of them.
"""

import json
import multiprocessing
import resource
import sys
import tempfile
from pathlib import Path

from benchmarks import vlm
from benchmarks.jobs import GPU_JOBS

JOB = GPU_JOBS["vlm-256m"].shrunk()
PICTURE_SIZE = (320, 240)


def train(folder: Path, count: int) -> None:
    import distrain

    data = {"train": folder / "rows.jsonl", "cache_dir": folder / "cache"}
    keys = {"output_dir": folder / "run", "model": {"path": folder.parent / "model"}}
    keys |= {"data": data | {"processor_kwargs": vlm.processor_kwargs(JOB.tile)}}
    distrain.train(distrain.load_recipe(keys | {"train": {"global_batch_size": 50, "epochs": 1}, "log": {"to": []}}))
    peak = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)) / 2**10
    files, cache = (sum(f.stat().st_size for f in folder.glob(each)) / 2**20 for each in ("*.jpg", "cache/**/*"))
    decoded = count * 3 * JOB.tile**2 * 4 / 2**20
    print(f"| {count:,} | {files:,.0f} | {decoded:,.0f} | {cache:.1f} | {peak:,.0f} |", flush=True)


def in_a_process(function: object, *arguments: object) -> None:
    process = multiprocessing.Process(target=function, args=arguments)  # type: ignore[arg-type]
    process.start()
    process.join()
    assert process.exitcode == 0


def write_rows(folder: Path, count: int) -> None:
    folder.mkdir()
    rows = vlm.rows([12] * count, folder, PICTURE_SIZE)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def main() -> None:
    print("| images | their files, MiB | as the tower's inputs, MiB | token cache, MiB | peak memory, MiB |")
    with tempfile.TemporaryDirectory() as scratch:
        in_a_process(vlm.save_random_model, JOB.model, Path(scratch, "model"))
        for count in map(int, sys.argv[1:] or ["1000", "10000"]):
            in_a_process(write_rows, Path(scratch, str(count)), count)
            in_a_process(train, Path(scratch, str(count)), count)


if __name__ == "__main__":
    main()
