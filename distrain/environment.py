"""Settings that torch reads once, as it starts. The user's own values stand."""

import os


def prepare_environment() -> None:
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for large CPU tensors: fewer faults and TLB misses
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # or each rank prints a C++ stack when a peer has gone
