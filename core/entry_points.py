"""Lists entry points without importlib.metadata, whose import is a tenth of a warm start."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def targets(group: str) -> list[str]:
    """The `module` or `module:attribute` of each entry point, from the folders on sys.path."""
    found = []
    for folder in _distributions():
        with suppress(OSError):
            text = Path(folder, "entry_points.txt").read_text(encoding="utf-8")
            for section in text.split(f"[{group}]")[1:]:
                entries = section.partition("\n[")[0]
                found += re.findall(r"^[^#=\n]+=\s*([\w.:]+)", entries, re.MULTILINE)
    return list(dict.fromkeys(found))


def _distributions() -> Iterator[str]:
    """Their metadata folders. As with imports, the first of a name hides any later one."""
    seen = set()
    for folder in sys.path:
        with suppress(OSError), os.scandir(folder or ".") as entries:
            for entry in sorted(entries, key=lambda each: each.name):
                stem, _, suffix = entry.name.rpartition(".")
                name = stem.partition("-")[0].lower()
                if suffix in ("dist-info", "egg-info") and name not in seen:
                    seen.add(name)
                    yield entry.path
