"""`quickthaw build`."""

import json
import sys
from argparse import Namespace
from pathlib import Path

from quickthaw import InvalidRequest, settings
from quickthaw.artifact.build import Build
from quickthaw.artifact.manifest import is_key
from quickthaw.artifact.origin import Origin


def build(arguments: Namespace) -> None:
    """Prints the artifact's key."""
    if is_key(arguments.model):
        raise InvalidRequest("a key names no source to build from; give the model that `ls` shows")
    if arguments.out and (arguments.store or arguments.force):
        raise InvalidRequest("--out writes a new folder; leave out --store and --force")
    quant, threads = settings.quant(arguments.quant), settings.threads(arguments.threads)
    job = Build(Origin.parse(arguments.model, arguments.revision, arguments.token), quant)
    found = None
    if arguments.out:
        place = arguments.out
        manifest = job.export(Path(place).expanduser(), threads)
    else:
        store = settings.store(arguments.store)
        place = store.url
        found = None if arguments.force else job.find(store)
        if found:
            job.write_refs(store, found)
        manifest = found or job.publish(store, threads)
    if arguments.json:
        cache = "store" if found else "miss"
        print(json.dumps({"artifact": manifest.key, "bytes": manifest.size, "cache": cache}))
        return
    verb = "already in" if found else "built into"
    print(f"{manifest.size / 1e6:,.1f} MB, {verb} {place}", file=sys.stderr)
    print(manifest.key)
