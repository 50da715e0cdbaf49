"""Fills the cache. Each rank takes whichever part is neither done nor locked, until none is left."""

import itertools
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import Timeout
from tqdm import tqdm

from distrain.data.cache import Cache, identity_of, is_whole, key_of
from distrain.data.encode.encoder import RecordEncoder
from distrain.data.encode.tokenizer import tokenizer_fingerprint
from distrain.data.images.file_list import ImageFileList
from distrain.data.images.processing import ImageProcessing
from distrain.data.parts import Part, PartReader, parts_of
from distrain.data.peers import Peers
from distrain.data.read.sources import FoundSource
from distrain.data.store import PartWriter, StoredPart
from distrain.data.workers import Workers, tokenizer_threads, usable_cores
from distrain.errors import UserError
from distrain.recipe import DataConfig

log = logging.getLogger(__name__)

_CACHE_FORMAT = 5  # raise it when the same input would give other files
_POLL_SECONDS = 0.05
_LOG_SECONDS = 60


class _Job:
    """Parts that are tokenized in order: one, or all of a source with a limit, where each needs the count so far."""

    def __init__(self, source_index: int, parts: list[Part], limit: int | None) -> None:
        self.source_index, self.parts, self.limit = source_index, parts, limit
        self.stored: list[StoredPart] = []

    @property
    def left(self) -> int | None:
        return None if self.limit is None else self.limit - sum(part.summary.records for part in self.stored)

    @property
    def next_part(self) -> Part | None:
        return self.parts[len(self.stored)] if len(self.stored) < len(self.parts) and self.left != 0 else None


class Tokenizing:
    """The work of tokenizing all of a recipe's sources into the cache, shared among the ranks."""

    def __init__(
        self,
        sources: list[FoundSource],
        data: DataConfig,
        tokenizer: Any,
        cache: Cache,
        max_length: int,
        images: ImageProcessing | None = None,
    ) -> None:
        self.data, self.cache, self.source_count = data, cache, len(sources)
        self.encoder = RecordEncoder(tokenizer, data, max_length, images)
        self.processor_key = images.settings.cache_key if images else None
        self.narrow = tokenizer is None or len(tokenizer) <= 1 << 16
        self.fingerprints = {
            "tokenizer": tokenizer_fingerprint(tokenizer),
            "template": key_of(getattr(tokenizer, "chat_template", None), data.chat_template_kwargs),
        }
        self.settings = key_of(
            _CACHE_FORMAT,
            self.fingerprints,
            data.prompt_format,
            data.learn,
            data.prompt_style,
            data.bad_rows,
            images and [images.settings.token_id],
        )
        self.jobs = [job for index, source in enumerate(sources) for job in _jobs(index, source, data)]
        self.files_tokenized = self.tokens_made = 0

    def run(self, rank: int = 0, ranks: int = 1) -> list[list[StoredPart]]:
        """Each source's parts, once all are in the cache."""
        self._finish(self.jobs, rank, ranks)
        by_source: list[list[StoredPart]] = [[] for _ in range(self.source_count)]
        for job in self.jobs:
            by_source[job.source_index] += job.stored
        return by_source

    def run_shard(self, index: int, count: int) -> list[StoredPart]:
        jobs = self.jobs[index::count]
        self._finish(jobs, 0, 1)
        return [part for job in jobs for part in job.stored]

    def _finish(self, jobs: list[_Job], rank: int, ranks: int) -> None:
        began = time.monotonic()
        waiting = [job for job in jobs if not self._take_cached(job)]
        if waiting:
            work = key_of(self.settings, [(identity_of(job.parts[0].paths), job.parts[0].reading) for job in jobs])
            self.peers = Peers(self.cache, work, rank, ranks)
            with self._working(waiting, rank, ranks):
                self._share(waiting)
        if self.files_tokenized:
            where = " on this rank" if ranks > 1 else ""
            log.info(
                f"Tokenized {self.files_tokenized:,} file(s) into {self.tokens_made:,} tokens "
                f"in {time.monotonic() - began:.1f} s{where}; the cache is {self.cache.root}"
            )

    @contextmanager
    def _working(self, jobs: list[_Job], rank: int, ranks: int) -> Iterator[None]:
        busy_here = min(int(os.environ.get("LOCAL_WORLD_SIZE", ranks)), ranks, len(jobs))
        self.workers = Workers(self.encoder, self.data.workers or usable_cores(busy_here))
        size = sum(part.size for job in jobs for part in job.parts)
        silent = None if rank == 0 else True  # None: a bar on a terminal only
        self.bar = tqdm(desc="tokenizing", total=size, unit="B", unit_scale=True, disable=silent, leave=False)
        self.logged_at = time.monotonic()
        try:
            with self.bar, tokenizer_threads(1):
                yield
        finally:
            self.workers.close()

    def _share(self, waiting: list[_Job]) -> None:
        while waiting := [job for job in waiting if not self._advance(job)]:
            time.sleep(_POLL_SECONDS * min(len(waiting), 20))

    def _advance(self, job: _Job) -> bool:
        before = self.bar.n
        if done := self._try(job):  # the bar also counts what other ranks did
            self.bar.update(before + sum(part.size for part in job.parts) - self.bar.n)
        return done

    def _take_cached(self, job: _Job) -> bool:
        """Whether the job is done, going only by what needs neither a lock nor a read of the data."""
        while part := job.next_part:
            digests = self.cache.remembered_digests(part.paths)
            if digests is None or not (stored := self._cached(part, digests, job.left)):
                return False
            job.stored.append(stored)
        return True

    def _try(self, job: _Job) -> bool:
        """False if another process is at it."""
        self.peers.check()
        while not self._take_cached(job) and (part := job.next_part):
            name = key_of(self.settings, [str(path.absolute()) for path in part.paths])
            try:
                with self.cache.lock(name).acquire(blocking=False), self.peers.told_of_failure():
                    self.peers.check()
                    job.stored.append(self._tokenized(part, job.left, name))
            except Timeout:
                return False
        return True

    def _folder(
        self, part: Part, digests: list[str], limit: int | None, has_cut_chats: bool, image_files: str | None
    ) -> Path:
        length = self.encoder.max_length if has_cut_chats else None
        images = image_files and (image_files, self.processor_key)
        return self.cache.root / "tokens" / key_of(self.settings, digests, part.reading, limit, length, images)

    def _cached(self, part: Part, digests: list[str], limit: int | None) -> StoredPart | None:
        """The tokens of rows with images also depend on the processor, and on what their files hold now."""
        image_files = ImageFileList(part, digests, limit, self.cache).digest() if self.processor_key else None
        for images, cut in itertools.product({None, image_files}, (False, True)):
            if is_whole(folder := self._folder(part, digests, limit, cut, images)):
                return StoredPart(part, folder, digests, images)
        return None

    def _tokenized(self, part: Part, limit: int | None, lock_name: str) -> StoredPart:
        identity = identity_of(part.paths)
        digests = self.cache.digests(part.paths)
        if stored := self._cached(part, digests, limit):
            return stored
        file_list = ImageFileList(part, digests, limit, self.cache)
        file_list.report_a_change()
        reader = PartReader(part, limit, self.bar.update)
        with self.cache.building(lock_name) as partial:
            with PartWriter(part, partial, self.narrow) as writer:
                for encoded in self.workers.encode(reader.batches(), part.names):
                    writer.add(encoded)
                    self._after_batch(part, writer.summary.tokens)
                writer.finish(reader.records)
            if identity != identity_of(part.paths):
                raise UserError(f"{part.paths[0]} changed while it was read. Start again once it is written.")
            has_images = writer.images.totals.images or writer.images.has_files
            image_files = file_list.move_from(partial) if has_images else None
            folder = self._folder(part, digests, limit, "cut messages" in writer.summary.counts, image_files)
            self.cache.publish(partial, folder)
        self.files_tokenized += len(part.files)
        self.tokens_made += writer.summary.tokens
        return StoredPart(part, folder, digests, image_files)

    def _after_batch(self, part: Part, tokens: int) -> None:
        self.peers.check()
        if self.bar.disable and time.monotonic() - self.logged_at > _LOG_SECONDS:
            self.logged_at = time.monotonic()
            log.info(f"Tokenizing {part.paths[0]}: {self.tokens_made + tokens:,} tokens so far")


def _jobs(source_index: int, source: FoundSource, data: DataConfig) -> list[_Job]:
    if source.is_flat or not source.files:
        return []
    parts = parts_of(source, data)
    if source.spec.limit is not None:
        return [_Job(source_index, parts, source.spec.limit)]
    return [_Job(source_index, [part], None) for part in parts]
