"""Maps a baked model's weights, and reads and verifies them just ahead of the first prompt.

Reading starts before numpy is imported, so this module must not import it at the top.
"""

from __future__ import annotations

import atexit
import mmap
import os
import threading
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import TYPE_CHECKING

from blake3 import blake3

from quickthaw import QuickthawError, timeline
from quickthaw.artifact.records import Damaged
from quickthaw.restore.weight_cache import Mapped, WeightFile

from .index import CHUNK_BYTES, REMEDY, Weights

if TYPE_CHECKING:
    from quickthaw.restore.packed_model import PackedModel
    from quickthaw.restore.progress import RestoreProgress

# A function's disk is fetched over the network on demand, so many reads must be under way at once.
_AHEAD_BYTES = 32 << 20
_ADVICE_BYTES = 1 << 20  # Linux cuts longer advice down to the disk's largest request
_EXIT_SECONDS = 1


class BakedWeights(WeightFile):
    """Checks the file on one thread, which leaves the other cores to the imports and the prompt."""

    def __init__(
        self, path: Path, weights: Weights, documents: Callable[[], Mapping[str, str]]
    ) -> None:
        self._path, self._weights, self._documents = path, weights, documents
        self._mapping: mmap.mmap | None = None
        self._lock = threading.Lock()
        self._verified, self._has_ended, self._is_stopped = 0, False, False
        self._failure: Exception | None = None
        self._progress: RestoreProgress | None = None
        self._tensor_ends: deque[int] = deque()  # of those that `_progress` has yet to count

    def prepare(self) -> bool:
        self._start()
        return False

    def open(self, packed: PackedModel, verify: bool) -> Mapped:
        import numpy as np

        from quickthaw.restore.progress import RestoreProgress

        if packed.name != self._weights.packing:
            raise QuickthawError(
                f"{self._path} is not packed as this release's {packed.backend.name} backend "
                f"reads it; use the cpu backend, or with this release {REMEDY}"
            )
        content = np.frombuffer(self._start(), np.uint8)
        with self._lock:
            self._tensor_ends.extend(place.stop for place in packed.tensor_places.values())
            self._progress = progress = RestoreProgress(list(packed.tensor_places))
        self._report()
        return Mapped(content, self._documents(), progress, "baked")

    def discard(self) -> None:
        self._is_stopped = True

    def _start(self) -> mmap.mmap:
        """Maps the file and starts to read it, unless that has been done."""
        if self._mapping is None:
            try:
                with FileIO(self._path) as file:
                    self._check_size(os.fstat(file.fileno()).st_size)
                    self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                    arguments = os.dup(file.fileno()), memoryview(self._mapping)
            except OSError as error:
                raise Damaged(f"cannot read {self._path}: {error.strerror}", REMEDY) from None
            self._thread = threading.Thread(target=self._read, args=arguments, daemon=True)
            atexit.register(self._at_exit)
            self._thread.start()
        return self._mapping

    def _check_size(self, size: int) -> None:
        """Refuses a truncated file, since reading a mapping past its end would kill the process."""
        if size != self._weights.size:
            fault = f"{self._path} has {size:,} bytes, and was baked with {self._weights.size:,}"
            raise Damaged(fault, REMEDY)

    def _read(self, descriptor: int, content: memoryview) -> None:
        try:
            advice = range(0, len(content), _ADVICE_BYTES)
            unadvised = deque(advice if hasattr(os, "posix_fadvise") else ())
            for expected in self._weights.chunks:
                while unadvised and unadvised[0] < self._verified + _AHEAD_BYTES:
                    start = unadvised.popleft()
                    with suppress(OSError):  # then hashing reads the pages, one fault at a time
                        os.posix_fadvise(descriptor, start, _ADVICE_BYTES, os.POSIX_FADV_WILLNEED)
                self._verify(content[self._verified :][:CHUNK_BYTES], expected)
                self._report()
        except Exception as error:
            self._failure = error
        os.close(descriptor)
        atexit.unregister(self._at_exit)
        self._has_ended = True
        self._report()

    def _verify(self, chunk: memoryview, expected: bytes) -> None:
        if self._is_stopped:
            raise QuickthawError("the restore was stopped; load the model again")
        start, stop = self._verified, self._verified + len(chunk)
        with timeline.span("read a range"):
            if blake3(chunk).digest() != expected:
                raise Damaged(f"{self._path} is corrupt (bytes {start} to {stop})", REMEDY)
        self._verified = stop

    def _report(self) -> None:
        """Tells the engine of the tensors that have been verified since the last call."""
        with self._lock:
            if progress := self._progress:
                has_ended = self._has_ended  # read first, so that no tensor is left uncounted
                while self._tensor_ends and self._tensor_ends[0] <= self._verified:
                    self._tensor_ends.popleft()
                    progress.advance()
                if has_ended:
                    progress.end(self._failure)

    def _at_exit(self) -> None:
        self.discard()
        self._thread.join(_EXIT_SECONDS)
