"""The contract of every built-in store, and what is particular to S3."""

import gc
import http.client
import json
import os
import random
import shutil
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import boto3
import pytest
from boto3.s3.transfer import TransferConfig
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.credentials import Credentials

import quickthaw
from quickthaw import NotFound, QuickthawError, Unavailable
from quickthaw.artifact.stores import open_store
from quickthaw.contracts.store import retry
from quickthaw.plugins.stores import buffers, s3_direct
from quickthaw.plugins.stores.folder import FolderStore
from support import HELLO, error, faults, refusal, servers, stores

ODD_KEY = "a/é +%20~*'(x)&=?#"


@pytest.fixture
def profile(tmp_path, monkeypatch):
    """Credentials that only boto3 can find."""
    keys = {"AccessKeyId": servers.ACCESS_KEY, "SecretAccessKey": servers.SECRET_KEY, "Version": 1}
    (tmp_path / "keys.json").write_text(json.dumps(keys))
    (tmp_path / "config").write_text(f"[profile mine]\ncredential_process=cat {tmp_path}/keys.json")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "mine")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")


@pytest.fixture(params=["variables", "profile"])
def either_client(request):
    if request.param == "profile":
        request.getfixturevalue("profile")


@pytest.fixture(params=["folder", "file url", "s3", "s3 by profile"])
def store(request, tmp_path):
    if request.param.startswith("s3"):
        url = request.getfixturevalue("s3_store")
        if request.param != "s3":
            request.getfixturevalue("profile")
        return open_store(url).inner
    folder = tmp_path / "my store"
    return open_store(folder.as_uri() if request.param == "file url" else str(folder)).inner


def test_a_store_reads_writes_lists_and_deletes(store, tmp_path):
    content = bytes(range(256)) * 40_000
    (tmp_path / "file").write_bytes(content)
    assert list(store.objects("a")) == []
    store.write("a/b/large", tmp_path / "file")
    store.write(ODD_KEY, b"old")
    store.write(ODD_KEY, b"new")
    store.write("ab/other", b"")
    assert store.read("a/b/large") == content
    assert store.read("a/b/large", 300, 305) == content[300:305]
    assert store.read(ODD_KEY, 1, 99) == b"ew"
    assert not store.read(ODD_KEY, 50, 99)
    listed = sorted(store.objects("a"))
    assert [each[:2] for each in listed] == [("a/b/large", len(content)), (ODD_KEY, 3)]
    assert all(-2 < age < 600 for *_, age in listed)
    store.renew()
    for _ in range(2):
        store.delete(ODD_KEY)
    with pytest.raises(NotFound):
        store.read(ODD_KEY)


def test_a_view_keeps_its_bytes_while_any_part_of_it_is_held(store):
    content, size = random.Random(0).randbytes(2 << 20), 1 << 20
    store.write("a/large", content)
    held = memoryview(store.read_view("a/large", 0, size))[5:9]
    for start, stop in ((1, size + 9), (7, 3 * size), (size + 1, 3 * size)):
        assert bytes(store.read_view("a/large", start, stop)) == content[start:stop]
    assert held == content[5:9]
    assert type(store.read("a/large", 0, size)) is bytes


def test_a_buffer_is_reused_only_while_others_are_in_use():
    size = buffers.SIZES[0]
    gc.collect()
    other = buffers.take(size)
    buffers.take(size)[:4] = b"used"
    assert buffers.take(size)[:4] == b"used"
    del other
    assert buffers.take(size)[:4] == bytes(4)


def test_a_view_whose_reply_is_cut_short_is_a_passing_failure(s3_store, monkeypatch):
    open_store(s3_store).write("large", bytes(1 << 20))
    with faults.proxy(os.environ["AWS_ENDPOINT_URL"]) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        proxy.choose = lambda _: "truncate"
        with pytest.raises(Unavailable, match="ended after 524288 of 1048576 bytes"):
            open_store(s3_store).inner.read_view("large", 0, 1 << 20)


def test_conditional_writes_compare_tags(store):
    assert store.write_if("a/key", b"one", None)
    assert not store.write_if("a/key", b"two", None)
    content, tag = store.read_tagged("a/key")
    assert content == b"one"
    assert store.write_if("a/key", b"three", tag)
    assert not store.write_if("a/key", b"four", tag)
    assert not store.write_if("a/absent", b"five", tag)
    assert store.read("a/key") == b"three"


def test_a_file_is_written_conditionally(store, tmp_path):
    stores.check_conditional_file(store, tmp_path / "file", 9 << 20)


def test_a_file_that_goes_to_s3_in_parts_is_too(s3_store, s3_endpoint, tmp_path, monkeypatch):
    parts = TransferConfig(multipart_threshold=5 << 20, multipart_chunksize=5 << 20)
    monkeypatch.setattr("quickthaw.plugins.stores.s3_boto._TRANSFER", parts)
    stores.check_conditional_file(open_store(s3_store).inner, tmp_path / "file", 6 << 20)
    left = servers.s3_client(s3_endpoint).list_multipart_uploads(Bucket=servers.BUCKET)
    assert not left.get("Uploads")


def test_racing_writers_have_one_winner(store):
    tag = None
    with ThreadPoolExecutor(16) as pool:
        for turn in range(4):
            contents = [b"%d %d" % (turn, writer) for writer in range(16)]
            won = pool.map(lambda c, t=tag: retry(lambda: store.write_if("k", c, t)), contents)
            winners = [content for content, has_won in zip(contents, won, strict=True) if has_won]
            content, tag = store.read_tagged("k")
            assert winners == [content]


def test_a_folder_writer_stopped_after_comparing_blocks_and_undoes_nobody(tmp_path):
    class Stopped(FolderStore):
        looks = 0

        def tag(self, key):
            tag, self.looks = super().tag(key), self.looks + 1
            if self.looks == 2:
                assert FolderStore(str(tmp_path)).write_if(key, b"rival", None)
            return tag

    late = Stopped(str(tmp_path))
    assert not retry(lambda: late.write_if("key", b"late", None))
    assert late.read("key") == b"rival"


def test_a_model_is_restored_from_s3(qwen2, s3_store, cache, either_client):
    built = quickthaw.load(qwen2, store=s3_store)
    shutil.rmtree(cache)
    restored = quickthaw.load(qwen2, store=s3_store)
    assert (built.cache, restored.cache) == ("miss", "store")
    assert error(restored.logits(HELLO), built.logits(HELLO)) == 0


def test_a_missing_bucket_is_named_and_starts_no_build(qwen2, s3_store, cache):
    assert "bucket nowhere does not exist" in refusal("run", qwen2, "Hi", "--store", "s3://nowhere")
    assert not (cache / "builds").exists()


@pytest.mark.parametrize(
    ("status", "code", "kind", "message"),
    [
        (403, "AccessDenied", QuickthawError, "s3:ListBucket"),
        (400, "ExpiredToken", QuickthawError, "credentials"),
        (403, "RequestTimeTooSkewed", QuickthawError, "clock"),
        (404, "Whatever", QuickthawError, "AWS_ENDPOINT_URL"),
        (501, "NotImplemented", QuickthawError, "conditional writes"),
        (409, "ConditionalRequestConflict", Unavailable, "try again"),
        (503, "SlowDown", Unavailable, "try again"),
        (522, "OriginTimedOut", Unavailable, "try again"),
        (404, "NoSuchKey", NotFound, "has no key"),
    ],
)
def test_a_refusal_is_explained(monkeypatch, either_client, status, code, kind, message):
    class Refusing(servers.QuietHandler):
        def do_GET(self):
            self.reply(status, f"<Error><Code>{code}</Code></Error>".encode())

    with servers.serving(Refusing) as endpoint:
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        with pytest.raises(QuickthawError, match=message) as caught:
            open_store("s3://models").inner.read("key")
    assert type(caught.value) is kind


@pytest.mark.parametrize("fault", ["truncate", "lose"])
def test_a_reply_that_breaks_off_is_never_taken_for_the_object(proxy, either_client, fault):
    store = open_store(proxy.store).inner
    store.write("key", b"all here")
    proxy.choose = lambda _: fault
    with pytest.raises(Unavailable, match="cannot reach"):
        store.read("key")


def test_corruption_that_tls_notices_is_transient(s3_store, either_client, monkeypatch):
    def spoiled(*_):
        raise ssl.SSLError("decryption failed or bad record mac")

    store = open_store(s3_store).inner
    store.write("key", b"all here")
    monkeypatch.setattr(http.client.HTTPResponse, "read", spoiled)
    with pytest.raises(Unavailable, match="bad record mac"):
        store.read("key")


def test_credentials_from_a_containers_endpoint_are_renewed(s3_store, monkeypatch):
    open_store(s3_store).inner.write("key", b"content")
    with servers.credentials_agent() as (variables, asked):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        store = open_store(s3_store).inner
        assert (store.read("key"), store.read("key"), len(asked)) == (b"content", b"content", 1)
        store.renew()
        assert (store.read("key"), len(asked)) == (b"content", 2)


def test_reads_and_small_writes_need_no_boto3_if_the_environment_has_all_settings(s3_store):
    code = (
        "import sys; from quickthaw.artifact.stores import open_store;"
        "open_store(sys.argv[1]).write(sys.argv[2], b'content');"
        "print(open_store(sys.argv[1]).read(sys.argv[2], 1, 3), 'botocore' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-P", "-c", code, s3_store, ODD_KEY])
    assert output.split() == [b"b'on'", b"False"]


@pytest.mark.parametrize("token", ["", "a/session+token="])
@pytest.mark.parametrize(("method", "content"), [("GET", b""), ("PUT", b"content")])
def test_the_request_signature_matches_botocore(monkeypatch, token, method, content):
    monkeypatch.setenv("AWS_SESSION_TOKEN", token)
    path, headers = "/a%20b/%C3%A9//c", {"host": "127.0.0.1:9", "range": "bytes=0-9"}
    ours = s3_direct.signed(method, path, headers, "eu-west-1", content)
    moment = datetime.strptime(ours["x-amz-date"], "%Y%m%dT%H%M%SZ").replace(tzinfo=UTC)
    monkeypatch.setattr("botocore.auth.get_current_datetime", lambda: moment)
    request = AWSRequest(method, f"http://127.0.0.1:9{path}", headers, content)
    keys = Credentials(servers.ACCESS_KEY, servers.SECRET_KEY, token)
    S3SigV4Auth(keys, "s3", "eu-west-1").add_auth(request)
    assert ours == {name.lower(): value for name, value in request.headers.items()}


@pytest.mark.parametrize("region", ["us-east-1", "eu-west-2", "cn-north-1", "us-iso-east-1"])
@pytest.mark.parametrize("bucket", ["models", "my.models", "fast--usw2-az1--x-s3", "Old_Style"])
def test_the_bucket_url_matches_botocore_or_is_none(monkeypatch, region, bucket):
    """Only names are computed: nothing is sent."""
    config = Config(s3={"addressing_style": "auto"})
    resolver = boto3.client("s3", region, config=config)._ruleset_resolver._provider
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    ours = s3_direct.bucket_url(bucket, region)
    assert bool(ours) == (region in ("us-east-1", "eu-west-2") and bucket.endswith("models"))
    if ours:
        assert ours == resolver.resolve_endpoint(Bucket=bucket, Region=region).url


def test_a_folder_with_setgid_is_shared_with_its_group_and_with_no_others(tmp_path):
    (root := tmp_path / "shared").mkdir()
    root.chmod(0o2775)
    umask = os.umask(0o002)
    try:
        open_store(str(root)).inner.write("jobs/records/one", b"private")
    finally:
        os.umask(umask)
    paths = (root / "jobs", root / "jobs/records", root / "jobs/records/one")
    assert [each.stat().st_mode & 0o777 for each in paths] == [0o770, 0o770, 0o660]


def test_a_profile_from_aws_login_names_the_package_that_it_needs(profile, tmp_path, monkeypatch):
    (tmp_path / "config").write_text("[profile mine]\nlogin_session=arn:aws:iam::1:user/me")
    monkeypatch.setattr("botocore.credentials.EC", None)  # as without awscrt
    with pytest.raises(QuickthawError, match=r"; install botocore\[crt\]$"):
        open_store("s3://models").inner.read("key")


@pytest.mark.parametrize("store", ["x" * 300, "x/" * 3000])
def test_an_overlong_folder_name_is_refused_by_name(qwen2, store):
    with pytest.raises(QuickthawError, match="too long; choose another --store"):
        quickthaw.load(qwen2, store=store)
