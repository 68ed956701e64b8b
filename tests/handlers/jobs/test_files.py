"""OpenAI's Files API: streaming, limits and presigned URLs."""

import json
import os
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import openai
import pytest

from quickthaw.handlers.api import Request
from quickthaw.handlers.aws_lambda import handler
from quickthaw.handlers.jobs import streaming, sweep
from quickthaw.plugins.stores.folder import FolderStore
from quickthaw.plugins.stores.s3 import S3Store
from support import batches, hosts, jobs, serving
from support import lambda_events as events

_BREAKS = """
from quickthaw import QuickthawError
from quickthaw.plugins.stores.folder import FolderStore

read = FolderStore.read

def broken(self, key, start=0, stop=None):
    content = read(self, key, start, stop)
    if content.startswith(b"break"):
        raise QuickthawError("the disk has failed; replace it")
    return content

FolderStore.read = broken
"""


def test_a_server_streams_a_file_both_ways_and_never_ends_a_broken_one_well(qwen2, tmp_path):
    content = os.urandom(9 << 20)  # over the limit on other bodies
    with serving.serve(tmp_path, qwen2, **hosts.install_plugin(tmp_path, _BREAKS)) as server:
        files = openai.OpenAI(base_url=server.url, api_key="any", max_retries=0).files
        expiry = {"anchor": "created_at", "seconds": 3600}
        file = files.create(file=("é 1.jsonl", content), purpose="batch", expires_after=expiry)
        assert (file.filename, file.bytes) == ("é 1.jsonl", len(content))
        assert file.expires_at - file.created_at == 3600
        assert files.wait_for_processing(file.id) == file
        assert files.content(file.id).content == content
        broken = files.create(file=bytes(streaming._RANGE_BYTES) + b"break", purpose="batch")
        with pytest.raises(openai.APIConnectionError):
            files.content(broken.id)


def test_a_large_file_takes_little_memory(service):
    body, headers = batches.form(b"@")
    start, _, end = body.partition(b"@")
    chunks = (start, *[bytes(1 << 16)] * 1024, end)
    batches.upload(service, "a")  # for the imports
    tracemalloc.start()
    try:
        facts = {"is_local": True, "can_stream_files": True}
        del headers["content-length"]
        reply = service.handle(Request("POST", "/v1/files", headers, lambda: chunks, **facts))
        path = f"/v1/files/{json.loads(reply.body)['id']}/content"
        size = sum(map(len, service.handle(Request("GET", path, {}, bytes, **facts)).stream))
        assert (size, tracemalloc.get_traced_memory()[1] < 16 << 20) == (64 << 20, True)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("content", "fields", "status", "cause"),
    [
        (b"", {}, 400, "is empty"),
        (b"a", {"purpose": "fine-tune"}, 400, 'purpose must be "batch"'),
        (
            b"a",
            {"expires_after[seconds]": "3600"},
            400,
            'expires_after.anchor must be "created_at"',
        ),
        (
            b"a",
            {"expires_after[anchor]": "created_at", "expires_after[seconds]": "60"},
            400,
            "expires_after.seconds must be a whole number from 3600 to 2592000, not '60'",
        ),
        (b"a", {"other": "a"}, 400, "no field 'other'"),
        (b"a", {"other": "a" * 99_999}, 400, "too long"),
        (bytes((1 << 20) + 1), {}, 413, "over 1 MB"),
    ],
    ids=range(7),
)
def test_a_bad_upload_is_refused_and_leaves_nothing(serve, content, fields, status, cause):
    service = serve(FILE_MB=1)
    got, reply, _ = jobs.send(service, "/v1/files", *batches.form(content, **fields))
    assert (got, cause in reply["error"]["message"]) == (status, True)
    assert not list(service.jobs.store.backend.objects("jobs/files"))


def test_an_upload_that_is_cut_short_is_no_file(service):
    body, headers = batches.form(b"a" * 999)
    assert jobs.send(service, "/v1/files", body[:-500], headers)[0] == 400
    assert jobs.send(service, "/v1/files")[1]["data"] == []


def test_a_callers_files_are_limited_until_they_expire(serve, skip):
    service = serve(CALLER_FILES_GB=1500 / 2**30)
    id = batches.upload(service, "a" * 1000)
    reply = jobs.send(service, "/v1/files", *batches.form(b"a" * 1000))[1]
    assert reply["error"]["code"] == "file_quota_exceeded"
    skip(8 * 24 * 3600)
    assert jobs.send(service, f"/v1/files/{id}")[0] == 404
    sweep.sweep(service.jobs)
    assert batches.upload(service, "a" * 1000)


def test_content_that_arrives_after_its_file_was_deleted_counts(serve):
    service = serve(CALLER_FILES_GB=1500 / 2**30)
    backend, id = service.jobs.store.backend, batches.upload(service, "a" * 1000)
    backend.delete(*(key for key, _, _ in backend.objects("jobs/files") if key.endswith(id)))
    reply = jobs.send(service, "/v1/files", *batches.form(b"a" * 1000))[1]
    assert reply["error"]["code"] == "file_quota_exceeded"


@pytest.fixture
def declare(serve, monkeypatch):
    """Returns a call that asks for an upload's URL, on a server with room for 2,500 bytes."""
    monkeypatch.setattr(FolderStore, "presign", lambda _, key, *rest: f"http://127.0.0.1/{key}")

    def call(size=1000):
        return jobs.send(service, "/v1/files", {"purpose": "batch", "filename": "a", "bytes": size})

    call.service = service = serve(CALLER_FILES_GB=2500 / 2**30, FILE_MB=0.001)
    return call


def test_an_uploads_url_counts_for_as_long_as_it_works(declare, skip):
    service = declare.service
    for _ in range(2):
        assert jobs.send(service, f"/v1/files/{declare()[1]['id']}", method="DELETE")[0] == 200
    assert declare()[1]["error"]["code"] == "file_quota_exceeded"
    assert jobs.send(service, "/v1/files", *batches.form(b"a" * 1000))[0] == 400
    assert jobs.send(service, "/v1/files")[1]["data"] == []
    skip(3700)  # an upload that has begun in time may still be under way
    sweep.sweep(service.jobs)
    assert declare()[0] == 400
    skip(3700)
    assert declare()[0] == 200
    skip(8 * 24 * 3600)
    sweep.sweep(service.jobs)
    assert not list(service.jobs.store.backend.objects("jobs/files"))


def test_a_file_that_is_to_come_counts_once_and_as_its_declared_size(declare):
    file = declare()[1]
    declare.service.jobs.store.backend.write(file["upload_url"].split("/", 3)[3], bytes(1000))
    assert [declare(500)[0] for _ in range(4)] == [200, 200, 200, 400]


@pytest.mark.parametrize("is_form", [False, True])
def test_uploads_at_the_same_time_cannot_exceed_the_limit(declare, monkeypatch, is_form):
    def upload(_):
        if is_form:
            return jobs.send(declare.service, "/v1/files", *batches.form(b"a" * 1000))[0]
        return declare()[0]

    def in_step(store, folder):
        listed = list(objects(store, folder))
        together.wait(60)
        return listed

    objects, together = FolderStore.objects, threading.Barrier(3)
    with monkeypatch.context() as patch, ThreadPoolExecutor(3) as pool:
        patch.setattr(FolderStore, "objects", in_step)
        accepted = list(pool.map(upload, range(3))).count(200)
    assert accepted + [upload(each) for each in range(3)].count(200) == 2


def test_on_lambda_a_file_of_any_size_goes_through_presigned_urls(qwen2, s3_store, monkeypatch):
    def call(path, body=None):
        event = events.function_url(body, path=path)
        reply = handler(event, SimpleNamespace(get_remaining_time_in_millis=lambda: 60_000))
        return reply["statusCode"], json.loads(reply["body"]), reply["headers"]

    for name, value in {"JOB_STORE": s3_store, "QUEUE": "store", "API_KEYS": events.KEY}.items():
        monkeypatch.setenv(f"QUICKTHAW_{name}", value)
    content = batches.text(3).encode("utf-16")
    with hosts.in_this_process(qwen2, monkeypatch):
        declared = {"purpose": "batch", "filename": "a", "bytes": len(content)}
        file = call("/v1/files", declared)[1]
        path = f"/v1/files/{file['id']}"
        batch = {"input_file_id": file["id"], "endpoint": batches.COMPLETIONS}
        assert call("/v1/batches", batch)[1]["error"]["code"] == "file_pending"
        assert httpx.put(file["upload_url"], content=content + b"more").status_code == 403
        assert call(path)[1]["status"] == "pending"
        httpx.put(file["upload_url"], content=content).raise_for_status()
        assert call(path)[1]["status"] == "processed"
        assert call("/v1/batches", batch)[1]["request_counts"]["total"] == 3
        status, _, headers = call(f"{path}/content")
        assert (status, httpx.get(headers["Location"]).content) == (307, content)


def test_a_presigned_url_of_aws_names_the_buckets_region(monkeypatch):
    for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.delenv(name, raising=False)  # signing sends nothing
    monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-west-1")
    url = httpx.URL(S3Store("s3://bucket/prefix").presign("a", 60))
    assert (url.host, url.path) == ("bucket.s3.eu-west-1.amazonaws.com", "/prefix/a")


def test_a_folder_says_that_it_cannot_presign(service):
    reply = jobs.send(service, "/v1/files", {"purpose": "batch", "filename": "a", "bytes": 1})[1]
    assert reply["error"]["code"] == "cannot_presign"
    assert jobs.send(service, "/v1/files")[1]["data"] == []


def test_a_presigned_url_of_gcs_signs_the_uploads_size(gcs, monkeypatch):
    from cryptography.hazmat.primitives.asymmetric import rsa
    from google.auth.crypt import RSASigner
    from google.oauth2.service_account import Credentials

    from quickthaw.plugins.stores.gcs import GcsStore

    store = GcsStore("gs://bucket/prefix")
    assert store.presign("a", 60) is None  # the emulator's credentials are anonymous
    account = Credentials(RSASigner(rsa.generate_private_key(65537, 2048)), "a@b.example", "")
    store._connected()
    monkeypatch.setattr("quickthaw.plugins.stores.gcs._credentials", lambda _: account)
    url = httpx.URL(store.presign("a", 60, 5))
    assert (url.path, url.params["X-Goog-Expires"]) == ("/bucket/prefix/a", "60")
    assert url.params["X-Goog-SignedHeaders"] == "content-length;host"
