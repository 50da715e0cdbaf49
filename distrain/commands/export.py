"""Writes a run or a checkpoint as a folder that stock libraries load."""

import logging
from pathlib import Path

from distrain.errors import UserError
from distrain.runtime.files import is_vacant
from distrain.runtime.local_paths import refuse_url

log = logging.getLogger(__name__)

_LONG_NAMES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
DTYPE_NAMES = (*_LONG_NAMES.values(), *_LONG_NAMES)


def export_run(
    run: str,
    out: Path,
    *,
    merge: bool = False,
    adapter_only: bool = False,
    dtype: str | None = None,
    base: str | None = None,
    average: int | None = None,
) -> None:
    refuse_url(out)
    if dtype not in (None, *DTYPE_NAMES):
        raise UserError(f"dtype is {dtype!r}. Use bf16, fp16 or fp32.")
    if merge and adapter_only:
        raise UserError("merge and adapter_only contradict each other. Leave one out.")
    if average is not None and (type(average) is not int or average < 1):
        raise UserError(f"average is {average!r}. Give the number of checkpoints, 1 or more.")
    if average and adapter_only:
        raise UserError("The mean of adapters' merged weights is no adapter. Leave out --adapter-only or --average.")
    if not Path(run).is_dir():
        raise UserError(f"There is no folder {run}. Name a run's output_dir or one of its checkpoints.")
    if not is_vacant(out):
        raise UserError(f"{out} is not an empty folder, and export replaces nothing. Name a new folder.")
    from distrain.commands.saved_runs import open_result  # after the checks, as torch takes seconds to import
    from distrain.results.averaging import last_checkpoints
    from distrain.results.export import export

    averaged = last_checkpoints(Path(run), average) if average else None
    source, spec = open_result(str(averaged[max(averaged)]) if averaged else run, base)
    if merge and not source.is_adapter:
        log.info("%s has no adapter, so there is nothing to merge; it is exported as it is.", run)
    if adapter_only and not source.is_adapter:
        raise UserError(f"{run} has no adapter. Name a LoRA run or its checkpoint, or remove --adapter-only.")
    precision = dtype and _LONG_NAMES.get(dtype, dtype)
    export(source, spec, out.resolve(), merge=merge, adapter_only=adapter_only, precision=precision, averaged=averaged)
    origin = f"the mean of steps {', '.join(map(str, averaged))} of {run}" if averaged else source.path
    log.info("Wrote %s from %s", out, origin)
