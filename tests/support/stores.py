"""Checks that the built-in stores share."""

import os


def check_conditional_file(store, path, size):
    path.write_bytes(first := os.urandom(size))
    assert store.tag("a/key") is None
    assert store.write_if("a/key", path, None)
    assert store.read_tagged("a/key") == (first, tag := store.tag("a/key"))
    path.write_bytes(second := os.urandom(size))
    assert not store.write_if("a/key", path, None)
    assert store.write_if("a/key", path, tag)
    path.write_bytes(first)
    assert not store.write_if("a/key", path, tag)
    assert store.read("a/key") == second
    store.write("empty", b"")
    assert store.write_if("empty", b"a", store.tag("empty"))
