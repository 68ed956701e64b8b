"""The gs:// store, through Google's client."""

import pytest

import quickthaw
from quickthaw import NotFound, QuickthawError, Unavailable
from quickthaw.artifact.stores import open_store
from quickthaw.handlers.sdk import check_store
from support import HELLO, stores


def test_gcs_passes_the_conformance_suite(gcs):
    report = check_store.check(gcs.store)
    assert (report.first_failure, len(report.stages)) == (None, 6)
    assert gcs.credentials == {None}


@pytest.mark.parametrize("size", [9, 9 << 20])  # the larger is a resumable upload
def test_a_file_is_written_conditionally(gcs, tmp_path, size):
    stores.check_conditional_file(open_store(gcs.store).inner, tmp_path / "file", size)


def test_a_model_is_built_into_gcs_and_restored_from_it(gcs, qwen2, monkeypatch):
    monkeypatch.setenv("QUICKTHAW_IMAGES_GB", "0")
    built = quickthaw.load(qwen2, store=gcs.store)
    restored = quickthaw.load(built.artifact, store=gcs.store)
    assert (built.cache, restored.cache) == ("miss", "store")
    assert (restored.logits(HELLO) == quickthaw.load(qwen2).logits(HELLO)).all()


@pytest.mark.parametrize(
    ("status", "kind", "cause"),
    [
        (404, NotFound, "has no key"),
        (403, QuickthawError, "grant storage.objects.get"),
        (429, Unavailable, "try again"),
        (503, Unavailable, "try again"),
    ],
)
def test_only_an_absence_is_a_miss_and_each_call_is_one_attempt(gcs, status, kind, cause):
    gcs.refusals += [status, status]
    with pytest.raises(QuickthawError, match=cause) as raised:
        open_store(gcs.store).inner.read("key")
    assert (raised.type, gcs.refusals) == (kind, [status])


def test_a_wrong_bucket_and_a_silent_server_are_named(gcs, monkeypatch):
    with pytest.raises(QuickthawError, match="the bucket absent does not exist"):
        open_store("gs://absent").inner.write("key", b"")
    with pytest.raises(QuickthawError, match="names no bucket"):
        open_store("gs:///models")
    monkeypatch.undo()
    with pytest.raises(Unavailable, match="cannot reach"):
        open_store(gcs.store).inner.read("key")
