"""`distrain data`: tokenize, and show what will be learned."""

import argparse
import contextlib
import itertools
import json
import logging
import sys
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from distrain.cli.arguments import add_recipe, positive_int
from distrain.errors import UserError
from distrain.recipe import load_recipe

if TYPE_CHECKING:
    from distrain.data import Corpus
    from distrain.data.row import Row
    from distrain.training.preview import WouldStart

log = logging.getLogger(__name__)

_SHOWN_ROWS = 3
_SAMPLED_LENGTHS = 200_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe(parser)
    parser.add_argument("--rows", type=_count, metavar="N", help=f"rows to show ({_SHOWN_ROWS}; --json, --step: all)")
    parser.add_argument("--json", action="store_true", help="print input_ids and labels, a row a line, in file order")
    parser.add_argument("--eval", action="store_true", help="show the evaluation rows in place of the training rows")
    parser.add_argument("--step", type=positive_int, metavar="N", help="show that step's rows, and where they are from")
    parser.add_argument("--shard", type=_shard, metavar="I/N", help="only tokenize share I (from 0) of N of the files")


def run(args: argparse.Namespace) -> None:
    recipe = load_recipe(args.recipe, args.overrides)
    if args.shard and (args.json or args.eval or args.step or args.rows is not None):
        raise UserError("--shard only tokenizes. Leave out --json, --rows, --step and --eval until all are done.")
    if args.step and args.eval:
        raise UserError("--step shows training rows, and --eval those of an evaluation. Leave one out.")
    with contextlib.redirect_stdout(sys.stderr):  # libraries print, and standard output is for the rows
        from distrain.data import prepare_corpus, tokenize_shard
        from distrain.training.preview import as_it_would_start

        start = as_it_would_start(recipe)
        if args.shard:
            tokenize_shard(start.recipe, start.limits, *args.shard)
            return
        corpus = start.corpus() if args.step else prepare_corpus(start.recipe, start.limits)
    if args.eval and not corpus.eval:
        raise UserError("The recipe has no evaluation rows. Set data.eval, data.eval_rows or data.eval_fraction.")
    if args.step:
        _print_step(start, corpus, args)
    else:
        _describe(corpus)
        _print_rows(corpus, args, recipe.objective.takes_pairs)
    sys.stdout.flush()  # so that a closed pipe shows here, where it is handled


def _describe(corpus: "Corpus") -> None:
    import numpy as np

    from distrain.data.preview import describe_lengths

    def sample(rows: int) -> np.ndarray:
        return np.linspace(0, rows - 1, min(rows, _SAMPLED_LENGTHS)).round().astype(np.int64)

    for label, fields in corpus.fields.items():
        for role, names in fields.items():
            log.info(f"{label}: {role}: {', '.join(name or '(no name)' for name in names)}")
    train = corpus.train
    lengths = train.lengths(train.in_file_order(sample(train.rows_per_epoch)))
    log.info(f"training: {describe_lengths(lengths, train.rows_per_epoch)}")
    for rows in corpus.eval:
        label = f"evaluation ({rows.name})" if rows.name else "evaluation"
        log.info(f"{label}: {describe_lengths(rows.lengths(sample(len(rows))), len(rows))}")


def _print_rows(corpus: "Corpus", args: argparse.Namespace, are_pairs: bool) -> None:
    from distrain.data.preview import as_json, show_rows

    rows = _eval_rows(corpus) if args.eval else _train_rows(corpus)
    if args.json:
        for row in itertools.islice(rows, args.rows):
            print(json.dumps(as_json(row, are_pairs)))
    else:
        shown = itertools.islice(rows, _SHOWN_ROWS if args.rows is None else args.rows)
        show_rows([("", row) for row in shown], corpus.tokenizer, sys.stdout, are_pairs)


def _print_step(start: "WouldStart", corpus: "Corpus", args: argparse.Namespace) -> None:
    from distrain.data.origins import Origins
    from distrain.data.preview import as_json, show_rows

    train, are_pairs = corpus.train, start.recipe.objective.takes_pairs
    if changed := start.changes_to_the_rows(corpus):
        log.warning(f"The run in {start.recipe.output_dir} may have had other rows than these: {changed[0]}")
    ids = start.ids_of_step(train, args.step).tolist()
    sources = Counter(train.origin(id)[0] for id in ids)
    log.info(f"step {args.step:,}: " + ", ".join(f"{count:,} row(s) of {name}" for name, count in sources.items()))
    if args.step in start.recipe.train.skip_steps:
        log.info("train.skip_steps passes over these rows")
    origins, shown = Origins(corpus.tokenizer), []
    for id in ids[: args.rows]:
        source, stretches = train.origin(id)
        if args.json:
            print(json.dumps(as_json(train.row(id), are_pairs) | {"source": source}))
        else:
            place = origins.of(stretches)
            named = place if place.startswith(f"{source},") else f"{source}: {place}"
            shown.append((f"from {named}", train.row(id)))
    show_rows(shown, corpus.tokenizer, sys.stdout, are_pairs)


def _train_rows(corpus: "Corpus") -> Iterator["Row"]:
    import numpy as np

    train = corpus.train
    return (train.row(int(train.in_file_order(np.array(place)))) for place in range(train.rows_per_epoch))


def _eval_rows(corpus: "Corpus") -> Iterator["Row"]:
    return (rows.row(index) for rows in corpus.eval for index in range(len(rows)))


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"needs a whole number, not {text!r}")
    return int(text)


def _shard(text: str) -> tuple[int, int]:
    index, _, count = text.partition("/")
    if not (index.isdecimal() and count.isdecimal() and int(index) < int(count)):
        raise argparse.ArgumentTypeError(f"needs I/N with I from 0 to N-1, such as 0/8, not {text!r}")
    return int(index), int(count)
