"""A part is what is tokenized and cached as one: a file, or a bundle of small ones."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import xxhash

from distrain.data.encode.encoder import Located, format_fields
from distrain.data.encode.prompt_maker import RewardedPromptNames, TrainingPromptNames
from distrain.data.prompt_rows import prompt_records
from distrain.data.read.fields import FieldNames, PairNames
from distrain.data.read.formats import read_records
from distrain.data.read.records import DataFile, Passage
from distrain.data.read.sources import FoundSource
from distrain.recipe import DataConfig

# Among many files, caching each small one by itself would take longer than tokenizing it.
_MANY_FILES, _SMALL_BYTES, _MEAN_BUNDLE = 100, 1 << 18, 256
_BATCH_CHARACTERS = 1 << 17


@dataclass(frozen=True)
class Part:
    """Files that are tokenized and cached together, and how their fields are read."""

    files: tuple[DataFile, ...]
    names: FieldNames

    @property
    def paths(self) -> list[Path]:
        return [file.path for file in self.files]

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.paths)

    @property
    def reading(self) -> list[object]:
        """All that decides, besides the bytes, which records come out."""
        decoding = [(file.format, file.compression, file.encoding, file.is_prose) for file in self.files]
        return [decoding, *self.names.reading]


def parts_of(source: FoundSource, data: DataConfig) -> list[Part]:
    of_prompts = RewardedPromptNames if source.has_rewards else TrainingPromptNames
    names = (of_prompts if source.has_prompts else PairNames if source.has_pairs else FieldNames)(
        source.spec.columns,
        format_fields(data),
        source.spec.ignore,
        split=source.split_in_column,
        role=source.role,
        numbers=source.numbers,
    )
    return [Part(tuple(bundle), names) for bundle in bundles_of(source.files)]


def bundles_of(files: Sequence[DataFile]) -> list[list[DataFile]]:
    bundles: list[list[DataFile]] = []
    is_open = False
    for file in files:
        is_small = len(files) > _MANY_FILES and file.path.stat().st_size < _SMALL_BYTES
        if is_open and is_small:
            bundles[-1].append(file)
        else:
            bundles.append([file])
        # A name, not a count, ends a bundle: so a new file changes only its own.
        is_open = is_small and xxhash.xxh3_64_intdigest(os.fsencode(file.path.name)) % _MEAN_BUNDLE > 0
    return bundles


class PartReader:
    """Reads at most `limit` records of a part, and counts them. A text file is one record."""

    def __init__(self, part: Part, limit: int | None, on_bytes: Callable[[int], object] = int) -> None:
        self.part, self.limit, self.on_bytes = part, limit, on_bytes
        self.records = 0

    def __iter__(self) -> Iterator[Located]:
        for index, file in enumerate(self.part.files):
            if self.records == self.limit:
                return
            yield from self._read(index, file)

    def batches(self) -> Iterator[list[Located]]:
        batch, size = [], 0
        for located in self:
            batch.append(located)
            size += located[2].size + 32
            if size >= _BATCH_CHARACTERS:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def _read(self, index: int, file: DataFile) -> Iterator[Located]:
        reported = unreported = 0
        read = prompt_records if isinstance(self.part.names, TrainingPromptNames) else read_records
        with file.open() as raw:
            for record in read(file, raw, self.part.names):
                yield index, file, record
                self.records += not isinstance(record.content, Passage) or record.content.last
                if self.records == self.limit:
                    break
                if (unreported := unreported + record.size) > _BATCH_CHARACTERS and not raw.closed:
                    self.on_bytes(raw.tell() - reported)
                    reported, unreported = raw.tell(), 0
        self.on_bytes(file.path.stat().st_size - reported)
