"""`distrain generate`: try or score a result, with the prompt format that it was trained on."""

import argparse
import json
import logging
import math
import os
from pathlib import Path

from distrain.cli.arguments import add_base, positive_int
from distrain.errors import UserError
from distrain.runtime.files import remove_partials, write_atomically
from distrain.runtime.local_paths import refuse_url

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="RUN_OR_FOLDER", help="a run, a checkpoint, a model folder or a hub name")
    parser.add_argument("prompt", metavar="PROMPT", type=_text, nargs="?")
    parser.add_argument(
        "--prompts",
        metavar="FILE",
        help="a prompt on each line, or rows as for training, whose last answer is left out",
    )
    parser.add_argument(
        "--columns",
        metavar="OURS=THEIRS,...",
        type=_columns,
        action="append",
        default=[],
        help="field names in --prompts, as a source's columns: prompt=question,completion=answer",
    )
    parser.add_argument(
        "--image",
        metavar="FILE",
        action="append",
        default=[],
        help="at an <image> in PROMPT, else before it; repeatable",
    )
    parser.add_argument("--system", metavar="TEXT", type=_text, help="the system prompt, for prompts that have none")
    parser.add_argument("-o", "--output", type=Path, metavar="OUT.jsonl", help="default: JSON lines on standard output")
    parser.add_argument("--max-new-tokens", type=positive_int, default=256, metavar="N", help="default: 256")
    parser.add_argument("--temperature", type=float, default=0.0, metavar="T", help="default: 0, the likeliest token")
    parser.add_argument(
        "--top-p",
        type=float,
        metavar="P",
        help="draw from the likeliest tokens that reach P; default: the model's, or 1",
    )
    parser.add_argument("-n", type=positive_int, default=1, help="samples for each prompt, a line each; default: 1")
    parser.add_argument("--seed", type=int, default=0, help="of the draws; default: 0")
    add_base(parser)


def _text(argument: str) -> str:
    """Python keeps the bytes that the locale cannot decode as surrogates, which no tokenizer takes."""
    return argument.encode(errors="surrogateescape").decode()


def _columns(argument: str) -> dict[str, str]:
    """Pairs with commas between them, or a JSON object as in a recipe."""
    try:
        pairs = (
            json.loads(argument).items() if "{" in argument else (each.split("=", 1) for each in argument.split(","))
        )
        return {ours.strip(): theirs.strip() for ours, theirs in pairs}
    except (ValueError, AttributeError):
        raise argparse.ArgumentTypeError(f"needs pairs such as prompt=question, not {argument!r}") from None


def run(args: argparse.Namespace) -> None:
    if not 0 <= args.temperature < math.inf:
        raise UserError("--temperature must be 0 or more.")
    if args.top_p is not None and not 0 < args.top_p <= 1:
        raise UserError("--top-p must be above 0 and at most 1.")
    if args.columns and args.prompts is None:
        raise UserError("--columns names the fields of a file. Add --prompts FILE, or remove it.")
    if args.image and args.prompts:
        raise UserError("--image goes with a PROMPT. In --prompts, give each row its images.")
    if (args.prompt is None) == (args.prompts is None):
        raise UserError("Give either a PROMPT or --prompts FILE.")
    if args.output:
        _refuse_unwritable(args.output)
    if not args.temperature and (args.n > 1 or args.top_p is not None):
        log.info("Without --temperature each token is the likeliest: samples are equal, and --top-p has no effect.")
    from distrain.commands.generate import SavedModel

    model = SavedModel(args.source, base=args.base, system=args.system)
    columns = {ours: theirs for given in args.columns for ours, theirs in given.items()}
    prompts = (
        model.encoder.read(args.prompts, model.data, columns)
        if args.prompts
        else [model.encoder.encode({"prompt": args.prompt, **({"images": args.image} if args.image else {})})]
    )
    samples = model.generate(prompts, args.max_new_tokens, args.n, args.temperature, args.top_p, args.seed)
    if cut := [len(sample.ids) for sample in samples if sample.is_cut_off]:
        which = f"{len(cut):,} of {len(samples):,} texts are" if args.prompts or args.n > 1 else "The text is"
        log.info("%s cut off after %d tokens; the model had not stopped. See --max-new-tokens.", which, max(cut))
    answers = [
        {"prompt": prompt.text, "generated": sample.text}
        | ({} if prompt.expected is None else {"expected": prompt.expected})
        for prompt, sample in zip((each for each in prompts for _ in range(args.n)), samples, strict=True)
    ]
    lines = "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in answers)
    if args.output:
        remove_partials(args.output)
        write_atomically(args.output, lines)
        log.info("Wrote %d answer(s) to %s", len(answers), args.output)
    else:
        print(lines if args.prompts or args.n > 1 else answers[0]["generated"] + "\n", end="")


def _refuse_unwritable(output: Path) -> None:
    """Before generating, which may take long. Only the answers of an earlier call are replaced."""
    refuse_url(output)
    if not os.access(output.parent, os.W_OK) or output.is_dir():
        raise UserError(f"Cannot write {output}. Name a file in a folder that exists and may be written to.")
    if output.is_file():
        with output.open("rb") as file:
            first = file.readline()
        if first and not (first.startswith(b'{"prompt": ') and b', "generated": ' in first):
            raise UserError(f"{output} exists, and generate did not write it. Name another file with -o.")
