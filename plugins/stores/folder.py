"""A store in a local folder: a path, or a file:// URL."""

import errno
import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

from quickthaw import NotFound, QuickthawError, Store


class FolderStore(Store):
    def __init__(self, url: str) -> None:
        super().__init__(url)
        if url.lower().startswith("file://"):
            parts = urlsplit(url)
            url = unquote(parts.netloc.removeprefix("localhost") + parts.path)
        self._root = Path(url).expanduser().absolute()

    def read(self, key: str, start: int = 0, stop: int | None = None) -> bytes:
        try:
            with (self._root / key).open("rb") as file:
                file.seek(start)
                return file.read(-1 if stop is None else stop - start)
        except FileNotFoundError:
            raise NotFound(f"{self.url} has no {key}") from None
        except OSError as error:
            raise self._failure("read", error) from error

    def write(self, key: str, content: bytes | Path) -> None:
        target = self._root / key
        # Writers take turns at one temporary name, so the next overwrites a killed one's.
        unfinished = self._root / ".unfinished"
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with (self._root / ".lock").open("ab") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                try:
                    _write_durably(unfinished, content)
                    unfinished.replace(target)
                finally:
                    with suppress(OSError):
                        unfinished.unlink()
        except OSError as error:
            raise self._failure("write to", error) from error

    def keys(self, prefix: str) -> Iterator[str]:
        for path in sorted((self._root / prefix).rglob("[!.]*")):
            if path.is_file():
                yield path.relative_to(self._root).as_posix()

    def _failure(self, action: str, error: OSError) -> QuickthawError:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return QuickthawError(
                f"no space left on the disk that holds the store {self._root}; "
                "free some, or choose another --store"
            )
        return QuickthawError(
            f"cannot {action} the store {self._root}: {error.strerror}; choose another --store"
        )


def _write_durably(path: Path, content: bytes | Path) -> None:
    if isinstance(content, Path):
        shutil.copyfile(content, path)
    else:
        path.write_bytes(content)
    with path.open("ab") as file:
        os.fsync(file.fileno())
