"""`torch.cuda`, and the other parts of torch that its CPU build lacks, on top of the native device."""

import functools
import importlib
import os
from types import SimpleNamespace

import torch
import torch.distributed as dist

from tests import emulator
from tests.emulator import library

_native = library.load()
_GPUS = int(os.environ[emulator.GPUS])
_CARD = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    total_memory=int(float(os.environ.get(emulator.GIB, "79.2")) * 2**30),
    multi_processor_count=132,
    memory_clock_rate=2_619_000,  # transformers picks its experts' code by these two
    memory_bus_width=5120,
)


def install():
    _native.emulator_configure(_GPUS, _CARD.total_memory)
    importlib.import_module("tests.emulator.kernels")  # first, as operators that have a CUDA kernel are left alone
    _native.emulator_register()
    _add_devices()
    _add_streams()
    _add_memory()
    _add_generators()
    _use_gloo_for_nccl()
    _compile_without_triton()


def _define(module, **functions):
    """Each name gets a plain function of its own: Dynamo keys its rules by them, and refuses duplicates and ctypes."""
    for name, function in functions.items():
        setattr(module, name, lambda *args, _function=function, **options: _function(*args, **options))


def _nothing(*_, **__):
    return None


def _device_count():
    """Read at each call, as a forked rank gets its variables after the import."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return _GPUS if visible is None else min(_GPUS, len(list(filter(None, visible.split(",")))))


def _exchange_device(index):
    before = _native.emulator_device()
    if index >= _device_count():
        raise RuntimeError("CUDA error: invalid device ordinal")
    if index >= 0:
        _native.emulator_set_device(index)
    return before


def _add_devices():
    importlib.import_module("torch.utils.flop_counter")  # with a CUDA version it would warn that Triton is missing
    torch.version.cuda, torch.cuda._initialized = "13.0", True
    _define(
        torch._C,
        _cuda_getDevice=_native.emulator_device,
        _cuda_setDevice=_exchange_device,
        _cuda_getDeviceCount=_device_count,
        _cuda_getArchFlags=lambda: "sm_80 sm_90 sm_100",
    )
    _define(
        torch.cuda,
        _exchange_device=_exchange_device,
        _maybe_exchange_device=_exchange_device,
        is_available=lambda: _device_count() > 0,
        device_count=_device_count,
        get_device_properties=lambda device=None: _CARD,
    )
    _define(torch.cuda.nvtx, range_push=_nothing, range_pop=_nothing)


class _Event(torch.Event):
    def __new__(cls, enable_timing=False, *_, **__):
        return super().__new__(cls, "cuda", enable_timing=enable_timing)


class _Stream(torch.Stream):
    cuda_stream = 0

    def __new__(cls, device=None, priority=0, **_):
        return super().__new__(cls, torch.device("cuda", torch.cuda._get_device_index(device, optional=True)))


def _add_streams():
    torch.cuda.Event, torch.cuda.Stream = _Event, _Stream
    _define(
        torch._C,
        _cuda_synchronize=lambda: _Stream().synchronize(),
        _cuda_getCurrentRawStream=lambda _: 0,
        _cuda_isCurrentStreamCapturing=lambda: False,
        _cuda_set_sync_debug_mode=_native.emulator_set_sync_debug_mode,
    )
    _define(torch.cuda, current_stream=_Stream, default_stream=_Stream, set_stream=_nothing)
    _define(torch.cuda.graphs, _cuda_isCurrentStreamCapturing=lambda: False)


def _memory_stats(device=None):
    sizes = {"current": _native.emulator_allocated(), "peak": _native.emulator_peak()}
    return {f"{kind}_bytes": {"all": sizes} for kind in ("allocated", "reserved", "active")}


def _resize_storage(storage, size, stock=torch.UntypedStorage.resize_):
    if storage.device.type != "cuda":
        return stock(storage, size)
    if not _native.emulator_resize_storage(storage._cdata, size):
        raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
    return storage


def _new_storage(cls, *args, stock=torch._C.StorageBase.__new__, **options):
    if torch.device(options.get("device") or "cpu").type != "cuda":
        return stock(cls, *args, **options)
    return torch.empty(args or 0, dtype=torch.uint8, device=options["device"]).untyped_storage()


def _add_memory():
    torch.UntypedStorage.resize_, torch.UntypedStorage.__new__ = _resize_storage, _new_storage  # for FSDP and deepcopy
    _define(
        torch._C,
        _cuda_emptyCache=_nothing,
        _cuda_memoryStats=_memory_stats,
        _cuda_resetPeakMemoryStats=lambda _: _native.emulator_reset_peak(),
        _accelerator_setAllocatorSettings=_nothing,
    )
    total = _CARD.total_memory
    _define(torch.cuda, mem_get_info=lambda device=None: (total - _native.emulator_allocated(), total))


def _add_generators():
    torch.cuda.default_generators = tuple(torch.Generator(f"cuda:{index}") for index in range(_GPUS))
    for index, generator in enumerate(torch.cuda.default_generators):
        _native.emulator_set_default_generator(index, generator._cdata)


def _use_gloo_for_nccl():
    """Collectives on device tensors reach gloo as host tensors, like any other operator's."""

    def init_process_group(backend=None, *args, stock=dist.init_process_group, device_id=None, **options):
        if backend in (None, "nccl"):
            backend = "gloo"
            # Told of gloo, DeepSpeed would copy to the host and back, which undoes a reduce-scatter in place.
            dist.get_backend = lambda group=None: "nccl"
        return stock(backend, *args, **options)

    dist.init_process_group = init_process_group
    dist.Logger.set_runtime_stats_and_log = _nothing  # DDP's timer for CUDA is not in this build


def _compile_without_triton():
    """Dynamo and AOTAutograd trace as they do on a GPU. Their graphs then run operator by operator."""
    stock = torch.compile

    @functools.wraps(stock)
    def compile(*args, backend="aot_eager", **options):
        return stock(*args, backend=backend, **options)

    torch.compile = compile
