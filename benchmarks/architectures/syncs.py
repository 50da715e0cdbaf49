"""Counts the host syncs of a forward and backward pass in bf16, for every architecture in transformers.

    python -m tests.emulator python -m benchmarks.architectures.syncs [TYPE ...]

On a real GPU, leave out the first three words. It prints the types that sync, by place.
"""

import argparse
import collections
import sys
import warnings

import torch
import transformers

from benchmarks.architectures import shrink
from distrain.data.micro_batch import collate
from distrain.kernels import registry
from distrain.kernels.base import KernelConfig
from distrain.kernels.checks.trial import KernelTrial
from distrain.models.language_model import LanguageModel
from tests.support.gpu import host_syncs

_LONGEST_ROW = 32
_UNCHECKED = ("attention", "recurrent", "grouped_mm", "allocator")  # their checks take long, and change no count


def syncs_of(model_type: str) -> list[str]:
    """The places of those in a model's second pass. The first also probes its masks."""
    device = torch.device("cuda")
    model = shrink.tiny_model(model_type).to(device).eval()
    trial = KernelTrial(model, model, lambda _: None, device, torch.bfloat16, _LONGEST_ROW, turned_off=_UNCHECKED)
    kernels = registry.add_kernels(trial, KernelConfig())
    language_model = LanguageModel(model, kernels, torch.bfloat16, _LONGEST_ROW).train()
    batch = collate(trial.rows, packed=kernels.packed, device=device)
    language_model.output(batch)
    with host_syncs() as places:
        language_model.summed_loss(batch, 1).backward()
    # A run in bf16 takes `grouped_mm`, which has none, but which some shrunk models are too narrow for.
    return [place for place in places if not place.startswith("kernels/experts.py")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    types_by_file: dict[str, set[str]] = collections.defaultdict(set)
    for model_type in parser.parse_args().types or sorted(shrink.CLASS_NAMES):
        try:
            places = collections.Counter(syncs_of(model_type))
        except Exception as error:  # the sweep itself says why a type cannot be shrunk, or trained on text
            places = collections.Counter([f"not run:{type(error).__name__}: {str(error)[:100]!r}"])
        print(f"{model_type:28}{dict(places)}", file=sys.stderr, flush=True)
        for place in places or ["none"]:
            types_by_file[place.partition(":")[0]].add(model_type)
    for file, types in sorted(types_by_file.items()):
        print(f"| {file} | {len(types)} | {'' if file == 'none' else ', '.join(sorted(types))} |")


if __name__ == "__main__":
    main()
