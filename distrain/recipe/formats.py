"""Reads a JSON, YAML or TOML recipe into plain values, refusing what would be misread."""

import json
import re
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import yaml

from distrain.errors import UserError
from distrain.recipe.limits import MAX_DEPTH, MAX_FILE_BYTES, check_limits, nested_too_deeply

_LONG_TOML_KEY = re.compile(r"""(?:\.[ \t]*[\w"'-]++[ \t]*){500}""")  # tomllib's time grows with its length squared


def _without_repeats(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {key!r} is given twice; keep one")
        mapping[key] = value
    return mapping


class _YamlLoader(yaml.SafeLoader):
    """YAML 1.2's scalars. PyYAML's own read `2e-4` as text, `12:00:00` as 43200 and `010` as 8."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.depth > MAX_DEPTH:  # Python's own limit comes only after seconds of scanning
            raise RecursionError
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        _without_repeats((key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        return super().construct_mapping(node, deep)


_YamlLoader.yaml_implicit_resolvers = {}
for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)",
    "merge": r"<<",
}.items():
    _YamlLoader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"^(?:{_pattern})$"), None)


def _parse_yaml(text: str, path: Path) -> Any:
    loader = _YamlLoader(text)
    root = loader.get_single_node()
    check_limits(root, path)  # before the values are built, when merge keys copy what their aliases hold
    return root and loader.construct_document(root)


def _parse_toml(text: str, path: Path) -> Any:
    if _LONG_TOML_KEY.search(text):
        raise nested_too_deeply(path)
    return tomllib.loads(text)


PARSERS: dict[str, Callable[[str, Path], Any]] = {
    ".json": lambda text, _: json.loads(text, object_pairs_hook=_without_repeats),
    ".yaml": _parse_yaml,
    ".yml": _parse_yaml,
    ".toml": _parse_toml,
}


def read_keys(path: Path, suffix: str | None = None) -> dict[str, Any]:
    """The mapping in a settings file, in the format that `suffix` (by default the file's own) names."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UserError(f"{path} is larger than 1 MiB, the limit for settings. Is it a data file?")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    if not text.strip():
        raise UserError(f"{path} is empty. Write its keys, or copy it again.")
    try:
        keys = PARSERS[suffix or path.suffix.lower()](text, path)
    except RecursionError:
        raise nested_too_deeply(path) from None
    except (ValueError, yaml.YAMLError) as error:
        raise UserError(f"{path} cannot be read: {_fault(error)}.{_likely_cause(text)}") from None
    if not isinstance(keys, dict):
        raise UserError(f"{path} must hold keys and their values, not a list or a single value.{_likely_cause(text)}")
    check_limits(keys, path)
    return keys


def _fault(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"{error}. JSON takes only double quotes, no comments, and no comma after a last item"
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:  # its own text quotes the line, secrets and all
        within = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
        return f"{error.problem}, on line {error.problem_mark.line + 1}{within}"
    return str(error)


def _likely_cause(text: str) -> str:
    """What copying from a web page leaves. Parsers stumble over it without naming it, and often lines later."""
    for number, line in enumerate(text.split("\n"), start=1):
        if line.startswith("```"):
            return f" Line {number} is a Markdown fence; remove it."
        if "\u00a0" in line:
            return f" Line {number} has a no-break space; type a plain one."
    return ""
