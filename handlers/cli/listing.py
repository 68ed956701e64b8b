"""`quickthaw ls` and `quickthaw plugins`."""

import json
import sys
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from quickthaw import NotFound, registry, settings
from quickthaw.artifact import refs
from quickthaw.artifact.manifest import Manifest
from quickthaw.artifact.records import Damaged
from quickthaw.errors import printable

from . import report


def artifacts(arguments: Namespace) -> None:
    store = settings.store(arguments.store)
    found = {}
    for key in refs.keys(store):
        owner = ""
        try:
            ref = refs.read_key(store, key)
            owner = f"{ref.name.model} at --quant {ref.name.quant or '(unset)'}: "
            manifest = Manifest.read(store, ref.artifact)
        except NotFound:
            continue  # deleted by hand
        except Damaged as error:
            report(Damaged(f"{owner}{error}"))
            continue
        found[ref.name.model, ref.name.revision or "", ref.artifact] = {
            "model": ref.name.model,
            "revision": ref.name.revision,
            "quant": manifest.recipe["quant"],
            "bytes": manifest.size,
            "artifact": ref.artifact,
        }
    rows: list[dict[str, Any]] = [found[each] for each in sorted(found)]
    if arguments.json:
        print(json.dumps(rows))
    elif not rows:
        print(f"{store.url} has no models yet; `quickthaw build MODEL` adds one", file=sys.stderr)
    else:
        _print_table(
            ("MODEL", "QUANT", "SIZE", "ARTIFACT"),
            [
                (
                    row["model"] + (f"@{row['revision']}" if row["revision"] else ""),
                    row["quant"],
                    f"{row['bytes'] / 1e6:,.1f} MB",
                    row["artifact"],
                )
                for row in rows
            ],
        )


def plugins(arguments: Namespace) -> None:
    rows = [
        {"kind": each.kind, "name": name, "plugin": claim.plugin}
        for each in registry.ALL
        for name, claims in sorted(each.claims().items())
        for claim in claims
    ]
    if arguments.json:
        print(json.dumps(rows))
    else:
        _print_table(("KIND", "NAME", "PLUGIN"), [tuple(row.values()) for row in rows])


def _print_table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = [heading, *([printable(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
