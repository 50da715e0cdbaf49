"""The recipe's `data` keys. The docstrings are the text of docs/reference.md."""

import os
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, field_validator, model_validator

from distrain.errors import UserError
from distrain.recipe.given_rows import GivenRows, is_data_frame, is_list_of_dicts, with_rows_held
from distrain.recipe.section import (
    Amount,
    Count,
    Fraction,
    OneOrMany,
    PathText,
    PositiveCount,
    Section,
    Texts,
)
from distrain.recipe.stages import Staged, combined
from distrain.runtime.local_paths import local_path


def _not_a_list_as_text(names: tuple[str, ...]) -> tuple[str, ...]:
    if any(name.startswith("[") for name in names):  # a shell has removed the quotes
        raise ValueError("""needs a JSON list, which a shell needs in quotes: 'KEY=["id","date"]'""")
    return names


_FieldNames = Annotated[Texts, AfterValidator(_not_a_list_as_text)]


class Source(Section):
    """One entry of `data.train` or `data.eval`: where its rows are, and how to read them."""

    path: Any
    """A file, folder, glob, `save_to_disk` folder, hub name, `Dataset`, pandas `DataFrame` or list of dicts. It may
    stand alone for the source."""
    name: str | None = None
    """A named source gets `loss/NAME` in each step's line, and `eval_loss/NAME` in an evaluation's."""
    weight: Staged[Amount] | None = None
    """The source's share of the rows. Give every source one, or none (which joins them). It may be 0, and may be
    stages: `{1: 3, 2000: 0}`, as `{first step: value}`."""
    columns: dict[str, str] = Field(default_factory=dict)
    """Our field names to the file's: `{"prompt": "question", "completion": "answer", "loss_weight": "score"}`."""
    ignore: _FieldNames = ()
    """Fields to leave unused, with no refusal or warning. `messages.name` names only a message's field."""
    split: str | None = None
    """The split of a hub data set or `save_to_disk` folder."""
    subset: str | None = None
    """The configuration of a hub data set."""
    revision: str | None = None
    """The branch, tag or commit of a hub data set."""
    limit: PositiveCount | None = None
    """Use only this many records, from the start."""
    encoding: str | None = None
    """The encoding of text, CSV and JSON files. Null: UTF-8."""
    dtype: Literal["uint16", "uint32"] | None = None
    """Read the files in place as flat token ids of this type. Megatron's index gives the type itself."""

    @model_validator(mode="before")
    @classmethod
    def _bare_path(cls, value: Any) -> Any:
        is_dataset_dict = isinstance(value, dict) and hasattr(value, "column_names")
        return value if isinstance(value, dict | Source) and not is_dataset_dict else {"path": value}

    @field_validator("path")
    @classmethod
    def _text_or_dataset(cls, value: Any) -> Any:
        if isinstance(value, str | os.PathLike) and value:
            return os.fspath(value)
        if hasattr(value, "column_names") or is_data_frame(value) or isinstance(value, GivenRows):
            return value
        if is_list_of_dicts(value):
            return GivenRows(value)
        raise ValueError("needs a file, folder, glob, hub name, Dataset, DataFrame or list of dicts")


def as_sources(value: Any) -> Any:
    """The value of `data.train` or `data.eval`, in which a list of rows has become one source."""
    return with_rows_held(value, Source.model_fields)


_AnySources = Annotated[tuple[Source, ...], OneOrMany, BeforeValidator(as_sources)]
Sources = Annotated[_AnySources, Field(min_length=1)]


class DataConfig(Section):
    """The recipe's `data` section: the sources, and how their records become rows."""

    alternatives = (("eval", "eval_rows", "eval_fraction"),)

    train: _AnySources = ()
    """A source or a list of them. A list of dicts is rows, unless each has only a source's keys. Only a
    `distrain.Trainer` does without."""
    eval: Sources | None = None
    """Sources to evaluate on, with the same keys as in `data.train`."""
    eval_rows: Count | None = None
    """Hold about this many rows out of `data.train` for evaluation, in whole groups. 0 frees those of earlier runs."""
    eval_fraction: Annotated[Fraction, Field(lt=1)] | None = None
    """Hold about this share of the rows out of `data.train` for evaluation."""
    hold_out: Literal["content", "position"] = "content"
    """How rows are held out. `content` keeps copies, documents, chats and a prompt's pairs on one side, also in later
    runs. `position` takes rows at random, and looks for no copies."""
    max_length: Annotated[PositiveCount, Field(ge=2)] | None = None
    """The longest sequence, in tokens. Null: the model's positions for examples, and at most 2,048 for running text."""
    overlong: Literal["truncate", "drop", "error"] = "truncate"
    """What happens to a longer example."""
    bad_rows: Literal["error", "drop"] = "error"
    """What happens to a row or file that cannot be learned as it is. `drop` leaves it out, and counts it."""
    pack: bool = True
    """Sequence packing: join `text` documents into rows of `max_length`. False makes each one row, under `overlong`."""
    prompt_format: Texts | None = None
    """A format string over the row's fields, or a list: the first whose fields are all non-empty is used."""
    prompt_style: Literal["auto", "plain", "chat", "format"] = "auto"
    """How a `prompt` of text is put: as it is, as a user's message, or in `prompt_format`. `auto`: as in the run that
    this one starts from, else `plain`."""
    chat_template: PathText | None = None
    """`chatml`, `firefly` or a `.jinja` file. Null: the tokenizer's."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Extra variables for the template, such as `enable_thinking`. A flag given as text (`False`, `no`) is refused."""
    learn: Literal["answers", "last_answer", "all"] = "answers"
    """Which tokens of an example count in the loss. `answers` is completion-only (assistant-only) loss."""
    fields: _FieldNames = ()
    """Numeric fields that every row has, for a loss function to read as `tokens.fields[NAME]`."""
    max_pixels: PositiveCount | None = None
    """Larger images are scaled down to this area. Null: as in the run that this one starts from, else the processor's
    own limit."""
    processor_kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    """Settings to change in the model's processor, such as `do_image_splitting`. The result's processor has them."""
    shuffle: bool = True
    """False takes the rows in file order."""
    cache_dir: Annotated[PathText, AfterValidator(local_path)] | None = None
    """The token cache; all nodes must see it. Null: `distrain/` under `$XDG_CACHE_HOME` or `~/.cache`."""
    workers: PositiveCount | None = None
    """Tokenizing processes, and threads that decode images. Null: one per CPU core."""

    def require_train(self) -> None:
        if not self.train:
            raise UserError(
                "data.train is missing or empty. Name the data to train on, or give each step its rows with "
                "distrain.Trainer."
            )

    @model_validator(mode="after")
    def _has_rows_to_hold_out(self) -> Self:
        if (self.eval_rows or self.eval_fraction) and not self.train:
            raise ValueError("there is no data.train to hold rows out of; set that, or name the rows in data.eval")
        return self

    @field_validator("train")
    @classmethod
    def _all_weighted_or_none(cls, sources: tuple[Source, ...]) -> tuple[Source, ...]:
        unweighted = [str(index) for index, source in enumerate(sources) if source.weight is None]
        if 0 < len(unweighted) < len(sources):
            raise ValueError(f"source {', '.join(unweighted)} has no weight; give every source a weight, or none")
        totals = {} if unweighted else combined(lambda *weights: sum(weights), *(each.weight for each in sources))
        for step in (step for step, total in totals.items() if not total):
            raise ValueError(f"every source has the weight 0 at step {step}; give one of them more")
        return sources

    @field_validator("eval")
    @classmethod
    def _unweighted(cls, sources: tuple[Source, ...] | None) -> tuple[Source, ...] | None:
        if any(source.weight is not None for source in sources or ()):
            raise ValueError("evaluation reads every row once; remove the weights")
        return sources

    @field_validator("chat_template_kwargs", "processor_kwargs")
    @classmethod
    def _flags_are_not_text(cls, variables: dict[str, Any]) -> dict[str, Any]:
        """An override's `False` and YAML's `no` are read as text, which a template takes as true."""
        for name, value in variables.items():
            flags = ("true", "false", "yes", "no", *(("on", "off") if name.startswith("enable_") else ()))
            if isinstance(value, str) and value.lower() in flags:
                raise ValueError(f"{name} is the text {value!r}; write true or false, in lower case and without quotes")
        return variables
