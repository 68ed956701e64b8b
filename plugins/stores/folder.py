"""A store in a local folder: a path, or a file:// URL."""

import errno
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

from quickthaw import NotFound, QuickthawError, Store

_ABANDONED_SECONDS = 3600


class FolderStore(Store):
    def __init__(self, url: str) -> None:
        super().__init__(url)
        if url.lower().startswith("file://"):
            parts = urlsplit(url)
            url = unquote(parts.netloc.removeprefix("localhost") + parts.path)
        self._root = Path(url).expanduser().absolute()
        if self._root.is_file():
            raise QuickthawError(f"the store {self._root} is a file; name a folder")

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
        unfinished = self._root / ".unfinished" / os.urandom(16).hex()
        try:
            for folder in (target.parent, unfinished.parent):
                folder.mkdir(parents=True, exist_ok=True)
            _sweep(unfinished.parent)
            _write_durably(unfinished, content)
            unfinished.replace(target)
        except OSError as error:
            raise self._failure("write to", error) from error
        finally:
            with suppress(OSError):
                unfinished.unlink()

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


def _sweep(folder: Path) -> None:
    """Remove what killed writers left."""
    for path in folder.iterdir():
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()


def _write_durably(path: Path, content: bytes | Path) -> None:
    if isinstance(content, Path):
        shutil.copyfile(content, path)
    else:
        path.write_bytes(content)
    with path.open("ab") as file:
        os.fsync(file.fileno())
