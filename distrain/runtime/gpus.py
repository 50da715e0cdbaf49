"""The GPUs that distrain knows by name."""

import re
from dataclasses import dataclass

from distrain.errors import UserError


@dataclass(frozen=True)
class Gpu:
    """One model of card."""

    name: str
    memory_gib: float  # as CUDA reports it, which is less than the name says
    tflops: float  # dense, in half precision with fp32 accumulation
    gb_per_second: float  # its memory's bandwidth
    has_bf16: bool = True


# Of a family, the usual card comes first.
GPUS = (
    *(Gpu("H100", 79.1, 989, 3350), Gpu("H100-PCIe", 79.1, 756, 2000), Gpu("H100-NVL", 93.0, 835, 3900)),
    *(Gpu("H200", 139.7, 989, 4800), Gpu("H200-NVL", 139.7, 835, 4800)),
    *(Gpu("GH200", 94.5, 989, 4000), Gpu("B200", 178.3, 2250, 8000)),
    *(Gpu("A100-80", 79.1, 312, 2039), Gpu("A100-40", 39.4, 312, 1555)),
    *(Gpu("A40", 44.3, 150, 696), Gpu("A10", 22.0, 125, 600)),
    *(Gpu("L40S", 44.3, 362, 864), Gpu("L40", 44.3, 181, 864)),
    *(Gpu("L4", 22.0, 121, 300), Gpu("A6000", 47.4, 155, 768)),
    *(Gpu("5090", 31.3, 209, 1792), Gpu("4090", 23.5, 165, 1008), Gpu("3090", 23.5, 71, 936)),
    *(Gpu("V100-32", 31.7, 125, 900, False), Gpu("V100-16", 15.7, 125, 900, False), Gpu("T4", 14.5, 65, 320, False)),
)
USUAL_GPU = GPUS[0]  # what an unknown one is taken to be
USUAL_LINK_GBIT = 400  # a second, from one GPU to other nodes


def find_gpu(name: str) -> Gpu | None:
    """By any name that has the card's words in it: `a100-40`, `RTX 4090`, `NVIDIA H100 80GB HBM3`."""
    words = set(_words(name))
    family = [gpu for gpu in GPUS if _words(gpu.name)[0] in words]
    return max(family, key=lambda gpu: len(words.intersection(_words(gpu.name))), default=None)


def known_gpu(name: str) -> Gpu:
    if gpu := find_gpu(name):
        return gpu
    names = ", ".join(gpu.name for gpu in GPUS)
    raise UserError(f"--gpu {name} is none of {names}. For another card, give --device cuda --memory GIB.")


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]*\d+s?|[a-z]+", name.lower().replace("rtx", " "))
