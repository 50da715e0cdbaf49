"""`log.profile`: a PyTorch profiler trace of one step."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from distrain.runtime.files import unused_name
from distrain.runtime.run_folder import RunFolder
from distrain.training.ownership import names_run

log = logging.getLogger(__name__)


@contextmanager
def traced(step: int, folder: RunFolder, run_id: str) -> Iterator[None]:
    with torch.profiler.profile(record_shapes=True) as profile:
        profile.add_metadata("distrain_run_id", run_id)
        yield
    trace = unused_name(folder.trace_file(step), lambda path: names_run(path, run_id))
    try:
        profile.export_chrome_trace(str(trace))
        log.info("wrote the profiler's trace to %s", trace)
    except (OSError, RuntimeError) as error:  # it must not cost the step
        log.warning("The profiler's trace could not be written to %s: %s", trace, error)
