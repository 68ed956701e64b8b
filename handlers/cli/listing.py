"""`quickthaw ls` and `quickthaw plugins`."""

import json
import sys
from argparse import Namespace
from collections.abc import Sequence

from quickthaw import NotFound, registry
from quickthaw.artifact import refs
from quickthaw.artifact.manifest import Manifest
from quickthaw.errors import printable
from quickthaw.loading import store_setting


def artifacts(arguments: Namespace) -> None:
    store = store_setting(arguments.store)
    named = {(ref.name.model, ref.name.revision or "", ref.artifact) for ref in refs.every(store)}
    rows = []
    for model, revision, key in sorted(named):
        try:
            manifest = Manifest.read(store, key)
        except NotFound:
            continue  # deleted by hand
        rows.append(
            {
                "model": model,
                "revision": revision or None,
                "quant": manifest.recipe["quant"],
                "bytes": manifest.size,
                "artifact": key,
            }
        )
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
