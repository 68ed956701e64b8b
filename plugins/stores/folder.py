"""Implements a store in a local folder, named by a path or a file:// URL."""

import errno
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

from blake3 import blake3

from quickthaw import NotFound, QuickthawError, Store, Unavailable

_ABANDONED_SECONDS = 3600


class FolderStore(Store):
    is_shared = False

    def __init__(self, url: str) -> None:
        super().__init__(url)
        if url.lower().startswith("file://"):
            parts = urlsplit(url)
            url = unquote(parts.netloc.removeprefix("localhost") + parts.path)
        self._root = Path(url).expanduser().absolute()
        if os.path.isfile(self._root):  # noqa: PTH113 (Path's raises for an overlong name)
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

    def read_tagged(self, key: str) -> tuple[bytes, str]:
        content = self.read(key)
        return content, blake3(content).hexdigest()

    def tag(self, key: str) -> str | None:
        """Returns the tag that `read_tagged` would, in constant memory, or None for no file."""
        try:
            with (self._root / key).open("rb") as file:
                hashed = blake3()
                while piece := file.read(1 << 20):
                    hashed.update(piece)
                return hashed.hexdigest()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise self._failure("read", error) from error

    def write(self, key: str, content: bytes | Path) -> None:
        with self._staged(key, content) as staged:
            _rename_durably(staged, self._root / key)

    def write_if(self, key: str, content: bytes | Path, tag: str | None) -> bool:
        """Writes the file if its tag is unchanged, with no lock that a stopped process could keep.

        A writer stages its file as a bid, deletes all other bids for the key, and only then
        compares the tag. So a rival has either renamed its bid into place already, which changes
        the tag, or has no bid left to rename.
        """
        with self._staged(key, content) as staged:
            if self.tag(key) != tag:
                return False
            prefix = blake3(key.encode()).hexdigest(16)
            bid = staged.with_name(f"{prefix}-{staged.name}")
            staged.replace(bid)
            for rival in set(bid.parent.glob(f"{prefix}-*")) - {bid}:
                rival.unlink(missing_ok=True)
            if self.tag(key) != tag:
                bid.unlink(missing_ok=True)
                return False
            _rename_durably(bid, self._root / key)
            return True

    def delete(self, key: str) -> None:
        try:
            (self._root / key).unlink(missing_ok=True)
        except OSError as error:
            raise self._failure("delete from", error) from error
        if "/" in key:
            with suppress(OSError):  # the folder is removed only if it is empty
                (self._root / key).parent.rmdir()

    def objects(self, folder: str) -> Iterator[tuple[str, int, float]]:
        def refuse(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError):
                raise self._failure("read", error) from error

        now = self._now()
        for parent, _, names in os.walk(self._root / folder, onerror=refuse):
            for path in (Path(parent, name) for name in names):
                with suppress(FileNotFoundError):
                    status = path.stat()
                    key = path.relative_to(self._root).as_posix()
                    yield key, status.st_size, now - status.st_mtime

    def _now(self) -> float:
        """Returns the time by the file system's clock, which may differ on a network disk."""
        try:
            with tempfile.TemporaryFile(dir=self._root) as file:
                return os.fstat(file.fileno()).st_mtime
        except OSError:  # a reader that cannot write never acts on an object's age
            return time.time()

    @contextmanager
    def _staged(self, key: str, content: bytes | Path) -> Iterator[Path]:
        """Writes the content durably to a temporary file, and yields its path for renaming."""
        staged = self._root / ".unfinished" / os.urandom(16).hex()
        try:
            self._root.mkdir(0o700, parents=True, exist_ok=True)
            # Setgid is how a folder is shared with a group, as by Kubernetes' fsGroup.
            mode = 0o770 if self._root.stat().st_mode & stat.S_ISGID else 0o700
            for folder in (*reversed(Path(key).parents[:-1]), staged.parent):
                (self._root / folder).mkdir(mode, parents=True, exist_ok=True)
            staged.touch(mode & 0o666)
            _write_durably(staged, content)
            _sweep(staged.parent, staged.stat().st_mtime)
            try:
                yield staged
            except FileNotFoundError as error:
                raise Unavailable(f"others are changing {key} in {self.url}; try again") from error
        except OSError as error:
            raise self._failure("write to", error) from error
        finally:
            with suppress(OSError):
                staged.unlink()

    def _failure(self, action: str, error: OSError) -> QuickthawError:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return QuickthawError(
                f"no space left on the disk that holds the store {self._root}; "
                "free some, or choose another --store"
            )
        return QuickthawError(
            f"cannot {action} the store {self._root}: {error.strerror}; choose another --store"
        )


def _sweep(folder: Path, now: float) -> None:
    """Removes the temporary files that killed writers left behind."""
    for path in folder.iterdir():
        with suppress(OSError):
            if now - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()


def _rename_durably(path: Path, target: Path) -> None:
    path.replace(target)
    with suppress(OSError):  # some file systems cannot, and the folder may have gone again
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _write_durably(path: Path, content: bytes | Path) -> None:
    if isinstance(content, Path):
        shutil.copyfile(content, path)
    else:
        path.write_bytes(content)
    with path.open("ab") as file:
        os.fsync(file.fileno())
