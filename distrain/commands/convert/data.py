"""The `data` section from another trainer's keys, with Axolotl's `datasets` and LLaMA-Factory's dataset_info.json."""

import re
from pathlib import Path
from typing import Any, Literal

from distrain.commands.convert.arguments import Arguments, Keys, given
from distrain.data.read.fields import MESSAGE_SWITCHES, REASONING_FIELDS
from distrain.data.read.formats import recognise
from distrain.recipe.formats import read_keys
from distrain.recipe.section import Amount, PositiveCount

_FILE_READERS = ("json", "csv", "parquet", "arrow", "text")  # as a path, these stand for the entry's data_files
# Our names for the fields that an entry names. LLaMA-Factory's `prompt` is an instruction.
_AXOLOTL_COLUMNS = {"field": "text", "text_column": "text"} | {
    f"field_{name}": name
    for name in (
        "messages",
        "tools",
        "system",
        "instruction",
        "input",
        "output",
        "prompt",
        "chosen",
        "rejected",
        "images",
    )
}
_FACTORY_COLUMNS = {"prompt": "instruction", "query": "input", "response": "output"} | {
    name: name for name in ("messages", "tools", "system", "history", "chosen", "rejected", "images")
}
_FACTORY_MAX_PIXELS = 768 * 768
_SHAPES_READ_AS_THERE = (None, "chat_template", "chat_template.default", "sharegpt", "completion", "pretrain")
# Keys of an entry, and the values for which they ask for what is done here anyway.
_READ_ANYWAY = {
    "message_property_mappings|message_field_(role|content)": ("role", "from", "content", "value"),
    "field_thinking|template_thinking_key": REASONING_FIELDS,
    "message_field_training": MESSAGE_SWITCHES,
    "roles": ("system", "user", "human", "assistant", "gpt", "model", "tool"),
    "roles_to_train": ("assistant", "gpt"),
    "train_on_eo[st]": ("turn",),
}


def data_keys(theirs: Arguments) -> Keys:
    train, evaluation = _sources(theirs)
    held_out = None if evaluation else theirs.take("val_set_size", Amount)
    learns_all = theirs.take("train_on_inputs", bool) or theirs.take("completion_only_loss", bool) is False
    thinking = given(enable_thinking=theirs.take("enable_thinking", bool))
    overlong = theirs.take("excess_length_strategy", Literal["drop", "truncate", "raise"])
    return given(
        train=_shortest(train) or theirs.fill_in("data.train", "./path/to/data.jsonl"),
        eval=_shortest(evaluation),
        **({"eval_rows": int(held_out)} if held_out and held_out >= 1 else {"eval_fraction": held_out or None}),
        max_length=theirs.take("max_seq_length", PositiveCount),
        overlong="error" if overlong == "raise" else overlong,
        learn="all" if learns_all else "last_answer" if theirs.take("mask_history", bool) else None,
        chat_template=_template(theirs),
        chat_template_kwargs=theirs.take("chat_template_kwargs", dict[str, Any], {}) | thinking,
        max_pixels=_max_pixels(theirs),
        processor_kwargs=theirs.take("processor_kwargs", dict[str, Any]),
        shuffle=_shuffle(theirs),
        workers=theirs.take("tokenize_num_workers", int) or None,
    )


def _sources(theirs: Arguments) -> tuple[list[Keys], list[Keys]]:
    if theirs.trainer == "LLaMA-Factory":
        train, evaluation = (_registered(theirs, setting) for setting in ("dataset", "eval_dataset"))
        if theirs.take("mix_strategy", str, "concat") != "concat":
            for source, weight in zip(train, theirs.take_names("interleave_probs") or "1" * len(train), strict=False):
                source["weight"] = weight
    elif theirs.spelled("datasets"):
        train, evaluation = (_listed(theirs, setting) for setting in ("datasets", "test_datasets"))
    else:
        train, evaluation = (_named(theirs, setting) for setting in ("train_file", "eval_file"))
        if train and not evaluation and (split := theirs.take("dataset_test_split", str)):
            evaluation = [train[0] | {"split": split}]
    limit = theirs.take("max_samples", PositiveCount)
    return [source | given(limit=limit) for source in train], evaluation


def _named(theirs: Arguments, setting: str) -> list[Keys]:
    paths = theirs.take(setting, str | list[str], [])
    more = _columns({"text": theirs.take("dataset_text_field", str, "text")}) if paths else {}
    if setting == "train_file" and isinstance(paths, str):
        more |= given(subset=theirs.take("dataset_config_name", str), split=theirs.take("dataset_train_split", str))
    return [{"path": path, **more} for path in ([paths] if isinstance(paths, str) else paths)]


def _listed(theirs: Arguments, setting: str) -> list[Keys]:
    entries = theirs.take(setting, str | list[str | dict[str, Any]], [])
    entries = [entries] if isinstance(entries, str) else entries
    return [source for entry in entries for source in _entry(theirs, setting, entry)]


def _entry(theirs: Arguments, setting: str, entry: str | Keys) -> list[Keys]:
    entry = {"path": entry} if isinstance(entry, str) else given(**entry)
    path, shape = str(entry.pop("path", "")), entry.pop("type", None)
    if isinstance(shape, dict):
        entry = shape | entry
    elif shape not in _SHAPES_READ_AS_THERE:
        theirs.reasons[f"{setting}.type"] = "a row's fields decide its prompt; check with `distrain data`"
    if str(shape).endswith(".intel"):  # Intel's orca_dpo_pairs
        entry["field_instruction"] = "question"
    more = _columns({ours: entry.pop(key) for key, ours in _AXOLOTL_COLUMNS.items() if key in entry})
    entry = {key: value for key, value in entry.items() if not _is_read_anyway(key, value)}
    paths, is_file = [path], entry.pop("ds_type", None) or recognise(Path(path))
    if "data_files" in entry and path in _FILE_READERS:
        paths, is_file = entry.pop("data_files"), True
    elif entry.pop("data_files", None):
        cause = f"download its data_files from {path}"
        paths, is_file = [theirs.fill_in(f"a path of {setting}", "./path/to/data", cause)], True
    if not is_file:
        more |= given(split=entry.pop("split", None), subset=entry.pop("name", None))
        more |= given(revision=entry.pop("revision", None))
    elif "[" not in str(entry.get("split")):  # a file is one split, whatever its name
        entry.pop("split", None)
    theirs.reasons |= {f"{setting}.{key}": "a source has no such setting" for key, value in entry.items() if value}
    return [{"path": path, **more} for path in (paths if isinstance(paths, list) else [paths])]


def _is_read_anyway(key: str, value: Any) -> bool:
    values = value.values() if isinstance(value, dict) else [value]
    names = [name for item in values for name in (item if isinstance(item, list) else [item])]
    return any(re.fullmatch(keys, key) and all(n in usual for n in names) for keys, usual in _READ_ANYWAY.items())


def _registered(theirs: Arguments, setting: str) -> list[Keys]:
    """LLaMA-Factory's data sets are entries of a file, whose folder is named from the working directory."""
    folder = Path(theirs.take("dataset_dir", str))
    registry = read_keys(folder / "dataset_info.json") if (folder / "dataset_info.json").is_file() else {}
    ours = _FACTORY_COLUMNS | ({"prompt": "text"} if theirs.given.get("stage") == "pt" else {})
    sources = []
    for name in theirs.take_names(setting):
        entry = registry[name] if isinstance(registry.get(name), dict) else {}
        if entry.get("hf_hub_url") and not entry.get("folder"):
            source = given(path=entry["hf_hub_url"], subset=entry.get("subset"), split=entry.get("split", "train"))
        elif entry.get("file_name"):
            source = {"path": str(folder / str(entry["file_name"]))}
        else:
            cause = f"{folder / 'dataset_info.json'} gives no file or hub name for it. Convert where LLaMA-Factory runs"
            source = {"path": theirs.fill_in(f"the path of the data set {name}", f"./path/to/{name}", cause)}
        columns = entry["columns"] if isinstance(entry.get("columns"), dict) else {}
        if columns.get("images"):
            theirs.defaults["image_max_pixels"] = _FACTORY_MAX_PIXELS
        if entry.get("num_samples"):
            theirs.reasons[f"num_samples of {name}"] = "see a source's limit and weight"
        sources.append(source | _columns({ours[key]: field for key, field in columns.items() if key in ours}))
    return sources


def _columns(columns: Keys) -> Keys:
    return given(columns={ours: field for ours, field in columns.items() if field and field != ours} or None)


def _shortest(sources: list[Keys]) -> Any:
    short = [source if len(source) > 1 else source["path"] for source in sources]
    return short[0] if len(short) == 1 else short or None


def _max_pixels(theirs: Arguments) -> int | None:
    """Axolotl's `image_size` is a side, or a width and a height."""
    if size := theirs.take("image_size", PositiveCount | tuple[PositiveCount, PositiveCount]):
        theirs.notes.append(
            "data.max_pixels is the area of image_size. Larger images are scaled down, and keep their shape."
        )
        return size * size if isinstance(size, int) else size[0] * size[1]
    return theirs.take("image_max_pixels", PositiveCount)


def _template(theirs: Arguments) -> str | None:
    names = [theirs.given[name] for name in theirs.spelled("chat_template")]
    is_ours = any(name == "chatml" or str(name).endswith(".jinja") for name in names[:1])
    return theirs.take("chat_template", str) if is_ours else None


def _shuffle(theirs: Arguments) -> Literal[False] | None:
    order = theirs.take("train_sampling_strategy", str, "random")
    if order not in ("random", "sequential"):
        theirs.leave("train_sampling_strategy", "rows are shuffled, or taken in file order")
    return False if order == "sequential" or theirs.take("disable_shuffling", bool) else None
