"""The emulator keeps CUDA's rules, and catches planted faults that a CPU lets pass."""

import inspect
import re
import subprocess
import sys
import textwrap

import pytest
import torch

from distrain.cli import main
from distrain.data import micro_batch
from distrain.kernels import attention
from distrain.models import dummy
from distrain.runtime.host_copy import HostCopy
from distrain.training import reference
from distrain.training.batch_loader import BatchLoader
from tests import emulator
from tests.emulator import library
from tests.support import gpu, tiny
from tests.support.ranks import Ranks
from tests.support.runs import Trial

on_a_gpu = pytest.mark.gpu
with_the_emulator = pytest.mark.skipif(bool(emulator.why_unavailable()), reason=str(emulator.why_unavailable()))
PAIRS = [{"prompt": "Two and two?", "chosen": "Four.", "rejected": f"{number}"} for number in range(5, 9)]
# The function, a piece of its source, what replaces that, and what the run then prints.
FAULTS = {
    "a tensor left on the host": (
        micro_batch.collate,
        *("send(labels.ravel()[learned], device)", "torch.from_numpy(labels.ravel()[learned])", "same device"),
    ),
    "numpy of a device tensor": (reference._scores, ".cpu().numpy()", ".numpy()", "to numpy"),
    "a copy read before it arrives": (HostCopy.read, "self._arrived.synchronize()", "pass", "non-finite|NaN"),
    "a generator of the host": (
        dummy.build_dummy_model,
        *("manual_seed(0)).to(device)", "manual_seed(0), device=device)", "device type for generator"),
    ),
}


def plant(function, old, new):
    function = inspect.unwrap(function)
    source, names = textwrap.dedent(inspect.getsource(function)), {}
    assert source.count(old) == 1, f"{function.__qualname__} has changed, so plant this fault anew"
    exec(source.replace(old, new), function.__globals__, names)
    function.__code__ = inspect.unwrap(names[function.__name__]).__code__


def train_with(fault, words):
    plant(*FAULTS[fault][:3])
    return main(words)


@on_a_gpu
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_passes_on_a_cpu_and_is_caught(tmp_path, fault):
    if "arrives" in fault and not emulator.is_on():
        pytest.skip("on a real GPU this is a race")
    trial = Trial(tmp_path, tiny.save_text_model(tmp_path / "model"), PAIRS, objective__name="dpo", train__steps=1)
    on_cpu = Ranks(1, train_with, fault, trial.words(output_dir=tmp_path / "cpu"), env={"CUDA_VISIBLE_DEVICES": ""})
    on_gpu = Ranks(1, train_with, fault, trial.words())
    assert on_cpu.wait() == [0], on_cpu.output
    assert on_gpu.wait() != [0] and re.search(FAULTS[fault][3], on_gpu.output), on_gpu.output


def read_each_micro_batch():
    collate = BatchLoader.collate

    def collate_and_read(*arguments):
        (batch := collate(*arguments)).target_N.cpu()
        return batch

    BatchLoader.collate = collate_and_read


def break_flash_attention():
    attention.varlen_attn = lambda query, *_, **__: query


@on_a_gpu
@pytest.mark.parametrize(
    ("fault", "message"),
    [(read_each_micro_batch, r"does not list .*test_emulator\.py"), (break_flash_attention, "without variable-length")],
    ids=["a host sync", "a dropped kernel"],
)
def test_a_run_that_is_only_slower_fails_its_test(trial_of, fault, message):
    with pytest.raises(AssertionError, match=message):
        gpu.train(trial_of("llama"), before=fault)


@on_a_gpu
@pytest.mark.parametrize(
    ("operation", "syncs"),
    [
        *[(text, True) for text in ("x[0].item()", "x.cpu()", "x.nonzero()", "x[x > 0]", "torch.ones(2).cuda()")],
        *[(text, False) for text in ("x @ x * torch.tensor(2)", "x.to('cpu', non_blocking=True)")],
    ],
)
def test_what_is_a_host_sync(operation, syncs):
    x = torch.ones(2, device="cuda")
    with gpu.host_syncs() as places:
        eval(operation, {"x": x, "torch": torch})
    assert bool(places) == syncs


@on_a_gpu
def test_half_precision_matmuls_add_up_in_fp32_and_refuse_mixed_dtypes():
    left, right = (torch.randn(shape, device="cuda").bfloat16() for shape in ((8, 4096), (4096, 16)))
    exact = left.double() @ right.double()
    torch.testing.assert_close((left @ right).double(), exact, rtol=2**-7, atol=0.5)
    total = torch.ones(8, 16, dtype=torch.bfloat16, device="cuda")
    torch.testing.assert_close(total.addmm_(left, right).double(), exact + 1, rtol=2**-7, atol=0.5)
    with pytest.raises(RuntimeError, match="dtype"):
        left @ right.float()
    with pytest.raises(RuntimeError, match="16 bytes"):
        torch.nn.functional.grouped_mm(left[None, :, :12].contiguous(), right[None, :12])


@pytest.mark.slow
@with_the_emulator
def test_a_command_gets_the_gpus_and_their_memory():
    program = "import torch; print(torch.cuda.device_count(), flush=True); torch.empty(2**29, device='cuda:2')"
    command = [sys.executable, "-m", "tests.emulator", "--gpus", "3", "--gib", "1", "python", "-c", program]
    done = subprocess.run(command, cwd=gpu.ROOT, capture_output=True, text=True, timeout=300)
    assert done.stdout == "3\n" and "CUDA out of memory" in done.stderr


THREE_TESTS = """
import pytest, torch

@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_adding(device):
    torch.ones(2, device="cuda") + torch.ones(2, device=device)

@pytest.mark.gpu(real="it says so")
def test_hardware():
    pass
"""


def run_pytest(folder, compiler):
    library.COMPILER = compiler
    pytest.main([str(folder), "-q", "-ra", "--import-mode=importlib"])


@pytest.mark.slow
@with_the_emulator
@pytest.mark.parametrize(
    ("compiler", "ci", "expected"),
    [
        (library.COMPILER, "", ["two devices", "needs a real GPU: it says so", "1 failed, 1 passed, 1 skipped"]),
        ("no-compiler", "", ["no-compiler is not installed", "3 skipped"]),
        ("no-compiler", "true", ["no-compiler is not installed", "1 skipped", "2 errors"]),
    ],
    ids=["emulated", "no compiler", "no compiler in CI"],
)
def test_a_gpu_test_has_its_outcome_on_the_emulator_or_says_why_not(tmp_path, compiler, ci, expected):
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers =\n  gpu\n  slow\n")
    (tmp_path / "conftest.py").write_text("from tests.conftest import *\n")
    (tmp_path / "test_three.py").write_text(THREE_TESTS)
    started = Ranks(1, run_pytest, tmp_path, compiler, env={"CI": ci})
    started.results(300)
    assert all(text in started.output for text in expected), started.output
