"""Puts the data layer together: a recipe in, rows out."""

import logging
import sys
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from distrain.data.assumed_rows import USUAL_LENGTH, AssumedRows
from distrain.data.encode.call_format import CallFormat
from distrain.data.encode.findings import CONTEXT, FOR_REWARDS, LOOSE_TOKEN
from distrain.data.encode.prompts import PLAIN_FORMATS, commonest_style
from distrain.data.images.processing import ImageProcessing
from distrain.data.images.stored import ImageTotals
from distrain.data.limits import ModelLimits
from distrain.data.prompt_rows import PromptEncoder
from distrain.data.row import LOSS_WEIGHT
from distrain.data.row_encoder import RowEncoder, refuse_idle_weights
from distrain.data.selections import EvalSet
from distrain.data.source_rows import SourceRows, check_vocabulary
from distrain.data.source_setup import SourceSetup
from distrain.data.splits import Split, split_rows, unsplit
from distrain.data.tool_prompts import call_format_of
from distrain.data.train_rows import TrainRows
from distrain.errors import UserError
from distrain.recipe import DataConfig, ObjectiveConfig, Recipe, RolloutConfig, TrainedTokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Corpus:
    """A recipe's tokenized data: the training rows, the evaluation rows and the tokenizer that made them."""

    tokenizer: Any  # None only if all rows are pre-tokenized and the model has no tokenizer
    max_length: int  # `data.max_length`; else a window, or the longest sequence with its samples if that is more
    eval: list[EvalSet]
    train: TrainRows
    stop_token_ids: list[int]  # all that end an answer or a document, the main one first
    answer_stop_ids: list[int]  # those that end an answer
    prompt_style: dict[str, Any]  # for `PromptEncoder`
    fingerprints: dict[str, str]  # a hash of the content of each file or source, the tokenizer and the template
    fields: dict[str, dict[str, list[str]]]  # by source: the fields that are learned, context, unused and so on
    largest_id: int = 0  # in any training or evaluation row; of flat files, only the sampled blocks are looked at
    notes: dict[str, Any] = field(default_factory=dict)  # what a later run inherits, for `data` in distrain.json
    longest_sequence: int = 0  # with its samples, where the rows are prompts
    new_tokens: int = 0  # the most that are sampled after each row, where the rows are prompts
    # Of prompts: all that their rewards can read, in `data.train` and in `data.eval`.
    columns: dict[str, list[str]] = field(default_factory=dict)
    encoder: RowEncoder | None = None  # for rows in memory; a plan's assumed corpus has none
    images: ImageProcessing | None = None  # None in a run without any, which then loads no tower
    image_totals: ImageTotals = field(default_factory=ImageTotals)  # of all training and evaluation rows
    call_format: CallFormat | None = None  # with `rollout.tools`


def prepare_corpus(
    recipe: Recipe,
    limits: ModelLimits,
    *,
    rank: int = 0,
    ranks: int = 1,
    positions: Mapping[str, Any] | None = None,
    needs_rows: bool = True,
) -> Corpus:
    """All ranks call this at once, and share the work through the cache. Every data mistake is raised here.

    `positions` are those of the checkpoint that the run resumes or branches from.
    """
    data = recipe.data
    if needs_rows or isinstance(recipe.model.tokenizer, TrainedTokenizer):
        data.require_train()
    if not data.train:
        return _corpus_without_rows(recipe, limits, rank, ranks)
    setup = SourceSetup(recipe, limits, ["train", "eval"])
    loaded, fingerprints = setup.load(rank, ranks)
    _check_idle_keys(data, loaded, is_same_run=limits.is_same_run)
    train, evaluation = loaded[: len(data.train)], loaded[len(data.train) :]
    for source in (source for source in train if LOSS_WEIGHT in source.numbers):
        refuse_idle_weights(recipe, source.label)
    if data.fields and not recipe.objective.traits.reads_data_fields:
        log.info("data.fields changes nothing, unless a loss function of your own reads them")
    split = split_rows(train, evaluation, data, recipe.seed, setup.history, setup.cache)
    return _corpus(recipe, setup, split, fingerprints, positions or {})


def _corpus(
    recipe: Recipe, setup: SourceSetup, split: Split, fingerprints: dict[str, str], positions: Mapping[str, Any]
) -> Corpus:
    data, train = setup.data, [each.source for each in split.train]
    stops = sum((source.stops for source in train), Counter[str]())
    answer_stops = [setup.tokenizer.convert_tokens_to_ids(token) for token, _ in stops.most_common()]
    eos = [] if setup.rules.eos is None else [setup.rules.eos]
    document_stops = eos if any(source.is_text for source in train) or not answer_stops else []
    longest = max(source.rows.longest_sequence for source in setup.loaded)
    longest = min(longest + new_tokens_of(recipe), max(longest, setup.max_positions or sys.maxsize))
    corpus = Corpus(
        tokenizer=setup.tokenizer,
        max_length=max(setup.rules.window, longest),
        longest_sequence=longest,
        eval=split.eval,
        train=TrainRows(split.train, recipe.seed if data.shuffle else None, positions, recipe.train.global_batch_size),
        stop_token_ids=list(dict.fromkeys(answer_stops + document_stops)),
        answer_stop_ids=answer_stops,
        prompt_style=commonest_style(data, sum((source.styles for source in train), Counter[str]()))
        or setup.earlier_style
        or {"kind": "plain"},
        fingerprints=fingerprints,
        fields={rows.source.title: rows.fields.by_role(data.learn == "all") for rows in setup.loaded},
        largest_id=max(rows.largest_id for rows in setup.loaded),
        notes=split.history.as_json() | {"earlier_prompt_style": setup.earlier_style},
        new_tokens=new_tokens_of(recipe),
        columns=_columns(setup.loaded),
    )
    return _with_images(_with_tools(corpus, recipe, setup), recipe, setup, may_come=False)


def _with_tools(corpus: Corpus, recipe: Recipe, setup: SourceSetup) -> Corpus:
    """A call may end in a stop token of its own."""
    if not recipe.rollout.tools:
        if recipe.rollout.max_turns != RolloutConfig().max_turns:
            log.info("rollout.max_turns changes nothing without rollout.tools")
        return corpus
    first = corpus.train.row(int(corpus.train.pick(0, 1)[0])).input_ids.tolist() if recipe.data.train else None
    call_format = call_format_of(setup.tokenizer, setup.data, first)
    stop = setup.tokenizer.convert_tokens_to_ids(call_format.stop)
    stops, of_answers = (list(dict.fromkeys([*ids, stop])) for ids in (corpus.stop_token_ids, corpus.answer_stop_ids))
    return replace(corpus, call_format=call_format, stop_token_ids=stops, answer_stop_ids=of_answers)


def _with_images(corpus: Corpus, recipe: Recipe, setup: SourceSetup, *, may_come: bool) -> Corpus:
    """`may_come` says that a loop of the user's brings rows of its own."""
    images = _images_in_use(recipe, setup, corpus.prompt_style, may_come)
    return replace(
        corpus,
        images=images,
        image_totals=sum((rows.images for rows in setup.loaded), ImageTotals()),
        notes=corpus.notes | (setup.images.settings.as_notes() if setup.images else {}),
        encoder=RowEncoder(recipe, setup.tokenizing.encoder, setup.rules, takes_images=images is not None),
    )


def _images_in_use(recipe: Recipe, setup: SourceSetup, style: dict[str, Any], may_come: bool) -> ImageProcessing | None:
    """The model's processor, if the rows or `log.samples` have images, or if any may come."""
    images, data = setup.images, recipe.data
    is_used = any(rows.images.images for rows in setup.loaded)
    if images and not is_used and recipe.log.samples and setup.tokenizer is not None:
        is_used = any(prompt.images for prompt in PromptEncoder(setup.tokenizer, style, images=images).samples(recipe))
    if images and not is_used and may_come:
        with suppress(UserError):  # the model still trains on text
            images.require_usable()
            is_used = True
    if not (images and is_used):
        for key in (key for key in ("max_pixels", "processor_kwargs") if getattr(data, key)):
            log.info(f"data.{key} changes nothing, as no row has an image")
        return None
    for rows in setup.loaded:
        rows.fields.refuse_any(LOOSE_TOKEN)
    if data.max_pixels and images.has_a_fixed_size:
        log.info("data.max_pixels saves no tokens, as this processor scales images up again; see data.processor_kwargs")
    return images


def _corpus_without_rows(recipe: Recipe, limits: ModelLimits, rank: int, ranks: int) -> Corpus:
    """For a recipe without `data.train`. The lengths of its rows are assumed, and any of them may be a chat."""
    setup = SourceSetup(recipe, limits, ["eval"])
    loaded, fingerprints = setup.load(rank, ranks)
    encoder, window = RowEncoder(recipe, setup.tokenizing.encoder, setup.rules), setup.rules.window
    answer_stops = [setup.tokenizer.convert_tokens_to_ids(token) for token in _stops_of_a_chat(encoder, setup)]
    documents = 2 if recipe.objective.takes_pairs else 1
    assumed: Any = AssumedRows(documents * min(USUAL_LENGTH, window), documents * window)
    corpus = Corpus(
        tokenizer=setup.tokenizer,
        max_length=max([window, *(source.rows.longest_sequence for source in loaded)]),
        eval=unsplit(loaded, setup.history).eval,
        train=assumed,
        stop_token_ids=[each for each in dict.fromkeys([*answer_stops, setup.rules.eos]) if each is not None],
        answer_stop_ids=answer_stops,
        prompt_style=_style_without_rows(setup),
        fingerprints=fingerprints,
        fields={rows.source.title: rows.fields.by_role(setup.data.learn == "all") for rows in loaded},
        largest_id=max((rows.largest_id for rows in loaded), default=0),
        notes=setup.history.as_json() | {"earlier_prompt_style": setup.earlier_style},
        new_tokens=new_tokens_of(recipe),
        columns=_columns(loaded),
    )
    return _with_images(_with_tools(corpus, recipe, setup), recipe, setup, may_come=True)


def _stops_of_a_chat(encoder: RowEncoder, setup: SourceSetup) -> list[str]:
    """The tokens that end an answer in the chat template, if there is one that can be learned."""
    chat = [{"role": "user", "content": "A"}, {"role": "assistant", "content": "B"}]
    with suppress(UserError):
        if setup.given_template:
            return list(encoder.for_objective(ObjectiveConfig()).encode([{"messages": chat}], needs_fields=False).stops)
    return []


def _style_without_rows(setup: SourceSetup) -> dict[str, Any]:
    """As the recipe says, else as `generate` puts a prompt to the starting model."""
    data = setup.data
    if data.prompt_format or data.prompt_style == "format":
        return {"kind": "format", "formats": list(data.prompt_format or [form.text for form in PLAIN_FORMATS])}
    is_open = data.prompt_style == "auto" and (data.chat_template or not setup.earlier_style)
    if data.prompt_style == "chat" or (is_open and setup.given_template):
        return {"kind": "chat", "template_kwargs": data.chat_template_kwargs}
    return {"kind": "plain"}


def new_tokens_of(recipe: Recipe) -> int:
    return recipe.rollout.max_new_tokens if recipe.objective.takes_prompts else 0


def _columns(sources: list[SourceRows]) -> dict[str, list[str]]:
    columns: dict[str, list[str]] = {}
    for rows in (rows for rows in sources if rows.source.has_rewards):
        roles, known = rows.fields.by_role(False), columns.setdefault(f"data.{rows.source.role}", [])
        known += [name for name in dict.fromkeys(roles[CONTEXT] + roles.get(FOR_REWARDS, [])) if name not in known]
    return columns


def prepare_eval(recipe: Recipe, limits: ModelLimits, *, rank: int = 0, ranks: int = 1) -> Corpus:
    """Only the rows to evaluate on: `data.eval`, else the held-out rows, else, without tasks, all of `data.train`."""
    data = recipe.data
    if data.eval:
        setup = SourceSetup(recipe, limits, ["eval"])
        loaded, fingerprints = setup.load(rank, ranks)
        return _corpus(recipe, setup, unsplit(loaded, setup.history), fingerprints, {})
    if not data.train:
        if not recipe.train.eval_tasks:
            raise UserError("There are no rows to evaluate on. Name some in data.eval, or name benchmarks in --tasks.")
        return _corpus_without_rows(recipe, limits, rank, ranks)
    setup = SourceSetup(recipe, limits, ["train"])
    loaded, fingerprints = setup.load(rank, ranks)
    split = split_rows(loaded, [], data, recipe.seed, setup.history, setup.cache)
    if not split.eval and not recipe.train.eval_tasks:
        log.warning("The recipe has no evaluation data, so this evaluates on data.train")
        split = unsplit(loaded, setup.history)
    return _corpus(recipe, setup, split, fingerprints, {})


def tokenize_shard(recipe: Recipe, limits: ModelLimits, index: int, count: int) -> None:
    """Cache every `count`-th file, from number `index` (the first is 0)."""
    recipe.data.require_train()
    setup = SourceSetup(recipe, limits, ["train", "eval"])
    parts = setup.tokenizing.run_shard(index, count)
    check_vocabulary(parts, setup.rules.vocabulary)
    files, tokens = sum(len(part.part.files) for part in parts), sum(part.summary.tokens for part in parts)
    log.info(f"Shard {index}/{count} is done: {files:,} file(s), {tokens:,} tokens")


def _check_idle_keys(data: DataConfig, sources: list[SourceRows], *, is_same_run: bool) -> None:
    """A key that changes no row gets a note. A new run is refused if its rows are not what the key asks for."""
    styles = {style.partition(":")[0] for source in sources for style in source.styles} - {"text"}
    if data.prompt_format and "format" not in styles:
        cause = "data.prompt_format fits no row: it is for rows with its fields and an output or completion"
        if "completion" in styles and not is_same_run:
            raise UserError(f"{cause}. Name the rows' fields in it, such as {{prompt}}, or remove it.")
        log.info(cause)
    if data.learn != "answers" and "ids" in styles:
        cause = f"data.learn={data.learn} does not apply to rows of input_ids: their labels say what is learned"
        is_met = data.learn == "all" and not any(source.counts["with context"] for source in sources)
        if styles == {"ids"} and not is_met and not is_same_run:
            raise UserError(f"{cause}. Remove it, and change the labels or masks.")
        log.info(cause)
    if data.chat_template_kwargs and "chat" not in styles:
        log.info("data.chat_template_kwargs changes nothing, as no row goes through the chat template")
    if not data.pack and not any(source.is_text for source in sources):
        log.info("data.pack=false changes nothing, as no source is running text")
