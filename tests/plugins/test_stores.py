import shutil

import pytest

import quickthaw
from quickthaw import NotFound, QuickthawError
from quickthaw.store import open_store
from support import HELLO, error, refusal, servers


@pytest.fixture(params=["folder", "file url", "s3"])
def store(request, tmp_path):
    if request.param == "s3":
        return open_store(request.getfixturevalue("s3_store"))
    folder = tmp_path / "my store"
    return open_store(folder.as_uri() if request.param == "file url" else str(folder))


def test_the_contract(store, tmp_path):
    content = bytes(range(256)) * 40_000  # more than one part of an upload
    (tmp_path / "file").write_bytes(content)
    assert list(store.keys("a")) == []
    store.write("a/b/large", tmp_path / "file")
    store.write("a/small", b"old")
    store.write("a/small", b"new")
    store.write("ab/other", b"")
    assert store.read("a/b/large") == content
    assert store.read("a/b/large", 300, 305) == content[300:305]
    assert store.read("a/small", 1, 99) == b"ew"
    assert not store.read("a/small", 50, 99)
    assert sorted(store.keys("a")) == ["a/b/large", "a/small"]
    with pytest.raises(NotFound):
        store.read("a/none")


def test_a_model_comes_back_from_s3(qwen2, s3_store, cache):
    built = quickthaw.load(qwen2, store=s3_store)
    shutil.rmtree(cache)
    restored = quickthaw.load(qwen2, store=s3_store)
    assert (built.cache, restored.cache) == ("miss", "store")
    assert error(restored.logits(HELLO), built.logits(HELLO)) == 0


def test_a_missing_bucket_is_named_and_starts_no_build(qwen2, s3_store, cache):
    assert "bucket nowhere does not exist" in refusal("run", qwen2, "Hi", "--store", "s3://nowhere")
    assert not (cache / "builds").exists()


def test_an_unreachable_store_is_no_miss(qwen2):
    assert "cannot reach s3://models" in refusal("build", qwen2, "--store", "s3://models")


@pytest.mark.parametrize(
    ("code", "message"), [("AccessDenied", "s3:ListBucket"), ("ExpiredToken", "credentials")]
)
def test_a_refusal_is_explained_and_is_no_miss(monkeypatch, code, message):
    class Refusing(servers.QuietHandler):
        def do_GET(self):
            self.reply(403, f"<Error><Code>{code}</Code></Error>".encode())

    with servers.serving(Refusing) as endpoint:
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        with pytest.raises(QuickthawError, match=message) as caught:
            open_store("s3://models").read("key")
    assert not isinstance(caught.value, NotFound)


def test_a_reply_that_breaks_off_is_fetched_again_and_is_never_taken_for_damage(monkeypatch):
    bodies = iter([b"half", b"half", b"all here", *[b"half"] * 3])

    class Breaking(servers.QuietHandler):
        def do_GET(self):
            self.reply(200, next(bodies), {"Content-Length": 8})

    with servers.serving(Breaking) as endpoint:
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        assert open_store("s3://models").read("key") == b"all here"
        with pytest.raises(QuickthawError, match="cannot reach"):
            open_store("s3://models").read("key")
