"""OpenAI's Batch API, and the chunks in which a batch's lines travel."""

import codecs
import dataclasses
import gzip
import json
import os
import threading
from collections import Counter

import openai
import pytest

from quickthaw import QuickthawError, hookimpl
from quickthaw.handlers.app.context import LAMBDA, CallContext
from quickthaw.handlers.app.keys import Caller
from quickthaw.handlers.jobs import sweep
from quickthaw.handlers.jobs.batches import chunk, creation, ending
from quickthaw.handlers.jobs.batches.parts import Parts, Result
from quickthaw.handlers.jobs.batches.usage import Usage
from quickthaw.handlers.jobs.consumer import Consumer
from quickthaw.handlers.jobs.plugin_app import PluginApp
from quickthaw.handlers.process import in_background
from support import COMMAND, api_key, api_keys, batches, hosts, jobs, servers, serving
from support.batches import COMPLETIONS, SHORT, create, fetch, line, outputs, text

_SLOW = """
import time, quickthaw

@quickthaw.hookimpl
def quickthaw_on_token(context, token):
    time.sleep(0.005)
"""


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(creation, "CHUNK_LINES", 4)


def names(results):
    return [each["custom_id"] for each in results]


def stored(service, folder):
    return [key for key, _, _ in service.jobs.store.backend.objects(f"jobs/{folder}")]


def test_with_openais_client_a_batch_survives_the_death_of_every_process(qwen2, tmp_path, receiver):
    variables = hosts.install_plugin(tmp_path, _SLOW) | {"QUICKTHAW_LEASE_SECONDS": "1"}

    def client_of(server):
        return openai.OpenAI(base_url=server.url, api_key="any", webhook_secret=jobs.secret("a"))

    def answered():
        return client.batches.retrieve(batch.id).request_counts.completed

    worker = [*COMMAND, "worker", qwen2]
    with (
        serving.serve(tmp_path, qwen2, **variables) as server,
        servers.running(worker, tmp_path / "worker.log", env=os.environ | variables),
    ):
        client = client_of(server)
        batch = batches.start_with_openai(client, receiver.url)
        assert (batch.status, batch.request_counts.total) == ("in_progress", 601)
        servers.wait_until(answered)
    # Leaving the block has sent SIGKILL to both.
    with serving.serve(tmp_path, qwen2, "--jobs", 0, **variables) as server:
        client = client_of(server)
        assert 0 < answered() < 600
        with servers.running(worker, tmp_path / "worker.log"):
            servers.wait_until(receiver.accepted)
        results = batches.check_with_openai(client, receiver.deliveries[0])
    assert openai.types.Completion.model_validate(results[0]["response"]["body"])


@pytest.mark.parametrize(
    "save",
    [
        lambda lines: codecs.BOM_UTF8 + "\r\n".join(lines).encode(),
        lambda lines: "\r".join(lines).encode(),
        lambda lines: "\r\n".join([*lines, ""]).encode("utf-16"),  # as PowerShell's > writes
        lambda lines: codecs.BOM_UTF16_BE + "\n".join(lines).encode("utf-16-be"),
        lambda lines: b"".join(f"{each} \n".encode("utf-8-sig") for each in lines),  # joined files
    ],
)
def test_a_file_gives_the_same_results_however_it_was_saved(service, save):
    body = SHORT | {"prompt": "é\u2028😀", "echo": True}
    id = create(service, save(["", line("é", body), " \t", "nonsense", line("b", body)]))
    jobs.work(service)
    answered, (failed,) = outputs(service, id)
    assert (names(answered), failed["error"]["line"]) == (["é", "b"], 4)
    assert answered[0]["response"]["body"]["choices"][0]["text"].startswith(body["prompt"])


def test_a_bad_line_fails_alone_and_is_named(service):
    lines = {
        line("a").encode(): None,
        line("a", SHORT | {"seed": 1}).encode(): "line 1 has the custom_id",
        line(None).encode(): 'no "custom_id"',
        line("é").encode("cp1252"): "not UTF-8",
        line("url", url=jobs.CHAT).encode(): "not the batch's endpoint",
        line("stream", SHORT | {"stream": True}).encode(): "cannot stream",
        line("hook", SHORT | {"webhook": "https://a.example"}).encode(): "give the batch one",
        line("long", {"prompt": "a" * 900}).encode(): "context",
        line("field", SHORT | {"n": "x"}).encode(): "n must be",
        json.dumps({"custom_id": "no url", "body": SHORT}).encode(): None,
    }
    id = create(service, b"\n".join(lines))
    jobs.work(service)
    answered, failed = outputs(service, id)
    assert names(answered) == ["a", "no url"]
    assert names(failed) == [None, None, None, "url", "stream", "hook", "long", "field"]
    for number, (each, cause) in enumerate(
        zip(failed, filter(None, lines.values()), strict=True), 2
    ):
        assert each["error"]["message"].startswith(f"line {number}: ")
        assert cause in each["error"]["message"]
    assert not stored(service, "batches") + stored(service, "open")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b" \n", "has no lines"),
        (gzip.compress(text(2).encode()), "is compressed"),
        (json.dumps([{}], indent=1).encode(), "each request on one line"),
        (text(9).encode("utf-16")[:-1], "broken UTF-16"),
        (text(11).encode(), "over 10 requests"),
        (b"\n" * 99, "over 40 lines"),
    ],
)
def test_an_unusable_file_gives_a_failed_batch_and_its_webhook(
    receiver, service, monkeypatch, content, cause
):
    monkeypatch.setattr("quickthaw.handlers.jobs.batches.lines.MOST_LINES", 10)
    batch = fetch(service, create(service, content, webhook=receiver.url))
    assert (batch["status"], cause in batch["errors"]["data"][0]["message"]) == ("failed", True)
    jobs.work(service)
    assert [each["type"] for each in receiver.accepted()] == ["batch.failed"]
    assert not stored(service, "batches")


@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        ({"endpoint": "/v1/models"}, 400, "must POST to one of"),
        ({"completion_window": "1d"}, 400, "completion_window must be"),
        ({"input_file_id": "../records"}, 404, "no such file"),
        ({"webhook_url": "https://a.example"}, 400, "no field 'webhook_url'"),
        ({"output_expires_after": {"anchor": "created_at", "seconds": 1}}, 400, "3600"),
    ],
)
def test_a_bad_request_for_a_batch_is_refused(service, fields, status, cause):
    body = {"input_file_id": batches.upload(service, text(1)), "endpoint": COMPLETIONS} | fields
    got, reply, _ = jobs.send(service, "/v1/batches", body)
    assert (got, cause in reply["error"]["message"]) == (status, True)


@pytest.mark.parametrize("status", ["cancelled", "expired"])
def test_a_batch_that_ends_early_keeps_its_results_and_names_the_other_lines(service, skip, status):
    id = create(service, text(10))
    jobs.work(service, most=1)
    assert fetch(service, id)["request_counts"] == {"total": 10, "completed": 4, "failed": 0}
    if status == "cancelled":
        assert jobs.send(service, f"/v1/batches/{id}/cancel", {})[1]["status"] == "cancelling"
    else:
        skip(25 * 3600)
    jobs.work(service)
    answered, failed = outputs(service, id)
    assert (fetch(service, id)["status"], len(answered)) == (status, 4)
    assert sorted(names(answered + failed)) == list("0123456789")
    assert {each["error"]["code"] for each in failed} == {f"batch_{status}"}


def test_a_stalled_worker_cannot_replace_a_cancelled_batchs_files(service, monkeypatch):
    id = create(service, text(10))
    jobs.work(service, most=1)
    jobs.send(service, f"/v1/batches/{id}/cancel", {})
    stale = service.jobs.store.read(id)
    with monkeypatch.context() as patch:
        patch.setattr(ending, "clean_up", lambda *_: None)  # the stalled one has read the parts
        jobs.work(service)
    before = outputs(service, id)
    monkeypatch.setattr(Parts, "saved", lambda _: {})  # it looked before the first chunk's save
    assert json.loads(ending.finish(service.jobs, stale).result)["failed"] == 10
    assert outputs(service, id) == before
    assert list(map(len, before)) == [4, 6]


def test_files_and_batches_belong_to_their_caller_and_keep_to_the_limits(serve):
    service = serve(API_KEYS=api_keys(ann="a", bob="b"), MAX_TOKENS=1)
    ann, bob = ({"authorization": f"Bearer {api_key(each)}"} for each in "ab")
    id = create(service, text(1), ann)
    jobs.work(service)
    batch = fetch(service, id, ann)
    (result,) = batches.download(service, batch["output_file_id"], ann)
    assert result["response"]["body"]["usage"]["completion_tokens"] == 1
    file, again = f"/v1/files/{batch['output_file_id']}", {"endpoint": COMPLETIONS}
    attempts = [
        (f"/v1/batches/{id}", None, None),
        (f"/v1/batches/{id}/cancel", {}, None),
        (f"/v1/jobs/{id}", None, "DELETE"),
        (f"{file}/content", None, None),
        (file, None, "DELETE"),
        ("/v1/batches", again | {"input_file_id": batch["input_file_id"]}, None),
    ]
    assert {jobs.send(service, path, body, bob, how)[0] for path, body, how in attempts} == {404}
    for path in ("/v1/files", "/v1/batches"):
        assert [bool(jobs.send(service, path, None, e)[1]["data"]) for e in (ann, bob)] == [1, 0]


@pytest.mark.parametrize("queue", ["", "store"])
def test_a_live_request_and_a_job_do_not_wait_for_a_batch(serve, monkeypatch, plugin, queue):
    monkeypatch.setattr("quickthaw.handlers.jobs.consumer._PEEK_SECONDS", 0.01)
    monkeypatch.setattr("quickthaw.handlers.jobs.store_queue._WAIT_SECONDS", 0.01)
    monkeypatch.setattr(chunk, "LINES_AT_ONCE", 2)
    begun, may_go_on = [], threading.Event()

    class Holding:
        @hookimpl
        def quickthaw_around_request(self, context):
            if context.route == COMPLETIONS:
                begun.append(context.id)
                may_go_on.wait(60)

    plugin(Holding())
    id = create(service := serve(QUEUE=queue), text(40))
    (consumer := Consumer(service.jobs, service.app, 3)).start()
    try:
        servers.wait_until(lambda: len(begun) == 2)
        job = jobs.submit(service)
        assert jobs.send(service, jobs.CHAT, jobs.ASK)[0] == 200
        servers.wait_until(lambda: jobs.fetch(service, job)["result"])
        assert len(begun) == 2  # the other chunks are left for other workers
        may_go_on.set()
        servers.wait_until(lambda: fetch(service, id)["status"] == "completed")
    finally:
        may_go_on.set()
        consumer.stop(5)
    assert len(begun) == 40


def test_a_batchs_lines_share_a_prefix_and_take_turns_with_their_callers_requests(service):
    def salt(**facts):
        caller = service.app.keys.caller(CallContext(caller="ann", **facts))
        return service.app.keys.cache_salt(caller, {})

    assert len({salt(), salt(batch="a"), salt(batch="a"), salt(batch="b")}) == 3


def test_a_line_that_the_deadline_meets_runs_again_whole(service, plugin, monkeypatch, clock):
    monkeypatch.setattr(chunk, "LINES_AT_ONCE", 1)
    tokens = []

    class Late:
        @hookimpl
        def quickthaw_on_token(self, context, token):
            tokens.append(token)
            if len(tokens) == 45:
                clock.now += 100

    plugin(Late())
    id = create(service, text(3, SHORT | {"max_tokens": 40}))
    jobs.work(service, clock.now + 100)
    assert fetch(service, id)["request_counts"] == {"total": 3, "completed": 1, "failed": 0}
    clock.now += 2
    jobs.work(service, clock.now + 100)
    answered, _ = outputs(service, id)
    assert [each["response"]["body"]["usage"]["completion_tokens"] for each in answered] == [40] * 3


def test_after_a_deadline_that_no_line_has_met_fewer_run_at_once(service, monkeypatch, clock):
    def late(self, line):
        counts[-1] += 1
        begun.wait(60)

    monkeypatch.setattr(creation, "CHUNK_LINES", 20)
    monkeypatch.setattr(chunk.ChunkRun, "_answer", late)
    create(service, text(20))
    counts = []
    for lines in (20, 8):
        counts.append(0)
        begun = threading.Barrier(lines, lambda: setattr(clock, "now", clock.now + 1000))
        jobs.work(service, clock.now + 100)
        clock.now += 100
    assert counts == [20, 8]


def test_lines_go_on_while_their_results_are_being_saved(service, monkeypatch):
    backend = service.jobs.store.backend
    parts, write = Parts(backend, "batch"), backend.write

    def write_after_a_line(*arguments):
        in_background(lambda: results.add(Result(2, "null"))).result(10)
        write(*arguments)

    monkeypatch.setattr(backend, "write", write_after_a_line)
    with parts.results(None) as results:
        results.add(Result(1, "null"))
        with parts.results(parts.save(0, results)) as saved:
            assert (saved.numbers(), results.numbers()) == ([1], [1, 2])


def test_a_line_that_kills_its_workers_fails_alone(service, monkeypatch, skip):
    answer, deaths = chunk.ChunkRun._execute, []

    def deadly(self, line, id):
        if line.number == 2:
            deaths.append(id)
            raise RuntimeError  # which loses the attempt, as a death does
        return answer(self, line, id)

    monkeypatch.setattr(chunk.ChunkRun, "_execute", deadly)
    id = create(service, text(4))
    while fetch(service, id)["status"] != "completed" and len(deaths) < 9:
        jobs.work(service)
        skip(100)
    answered, (failed,) = outputs(service, id)
    assert (names(answered), failed["error"]["code"]) == (["0", "2", "3"], "worker_lost")


@pytest.mark.parametrize(("failures", "counts"), [(4, [1, 0]), (5, [0, 1])])
def test_a_line_that_fails_in_the_server_is_tried_again_and_hides_the_cause(
    service, plugin, failures, counts
):
    left = list(range(failures))

    class Failing:
        @hookimpl
        def quickthaw_on_token(self, context, token):
            if left:
                raise QuickthawError(f"s3://secret/{left.pop()} is gone; restore it")

    plugin(Failing())
    id = create(service, text(1))
    jobs.work(service)
    assert list(map(len, outputs(service, id))) == counts
    assert "secret" not in str(outputs(service, id))


class Death(BaseException):
    """Stands for the end of the process, since nothing catches it."""


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_batch_ends_whole_whichever_write_its_process_dies_at(service, monkeypatch, skip):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    backend, left = service.jobs.store.backend, [-1]

    def mortal(call):
        def write(*arguments):
            if not left[0]:
                raise Death
            left[0] -= 1
            return call(*arguments)

        return write

    for name in ("write", "write_if", "delete"):
        monkeypatch.setattr(backend, name, mortal(getattr(backend, name)))
    body = {"input_file_id": batches.upload(service, text(5)), "endpoint": COMPLETIONS}
    service.jobs.store.check()

    def submit(key):
        return jobs.send(service, "/v1/batches", body, {"idempotency-key": str(key)})[1]["id"]

    for writes in range(99):
        left[0] = writes
        try:
            submit(writes)
            jobs.work(service)
            break
        except Death:
            left[0] = -1
        # A batch that was stored ends without its creator's help.
        known = [each["id"] for each in jobs.send(service, "/v1/batches")[1]["data"]]
        id = known[0] if known else submit(writes)
        for _ in range(3):
            skip(200)
            sweep.sweep(service.jobs)
            jobs.work(service)
        assert [names(each) for each in outputs(service, id)] == [list("01234"), []], writes
        assert submit(writes) == id
        jobs.send(service, f"/v1/jobs/{id}", method="DELETE")
    assert 25 < writes < 98


def test_a_batchs_usage_is_the_sum_of_its_lines(service):
    long = SHORT | {"prompt": "word " * 40, "n": 2}  # so that some tokens are cached
    id = create(service, text(5, long) + line("bad", {}))
    assert fetch(service, id)["usage"] is None
    for _ in range(2):
        jobs.work(service)
    own = [each["response"]["body"]["usage"] for each in outputs(service, id)[0]]
    usage = openai.types.Batch.model_validate(fetch(service, id)).usage
    assert (usage.input_tokens, usage.output_tokens, usage.total_tokens) == tuple(
        sum(each[f"{name}_tokens"] for each in own) for name in ("prompt", "completion", "total")
    )
    cached = sum(each["prompt_tokens_details"]["cached_tokens"] for each in own)
    assert (usage.input_tokens_details.cached_tokens, usage.output_tokens) == (cached, 20)
    assert cached


@pytest.mark.parametrize(
    ("body", "counts"),
    [
        (
            {
                "input_tokens": 9,
                "input_tokens_details": {"cached_tokens": 4, "cache_write_tokens": 0},
                "output_tokens": 3,
                "output_tokens_details": {"reasoning_tokens": 2},
            },
            (9, 4, 3, 2),
        ),
        ({"input_tokens": 5, "cache_read_input_tokens": 4, "output_tokens": 3}, (9, 4, 3, 0)),
        ({"prompt_tokens": 9, "total_tokens": 9}, (9, 0, 0, 0)),
        ({"type": "duration", "seconds": 9}, (0, 0, 0, 0)),
        ({"input_tokens": "many"}, (0, 0, 0, 0)),
        ("a plugin's own", (0, 0, 0, 0)),
    ],
    ids=["responses", "messages", "embeddings", "audio", "wrong count", "wrong usage"],
)
def test_each_apis_usage_counts(body, counts):
    usage = Usage()
    for reply in ({"usage": body}, "plain text"):
        usage.add(json.dumps({"body": reply}).encode())
    assert dataclasses.astuple(usage) == counts


def test_the_stores_calls_do_not_grow_with_a_chunks_lines(serve, monkeypatch):
    monkeypatch.setattr(creation, "CHUNK_LINES", 256)
    service, calls = serve(LEASE_SECONDS=600), Counter()
    service.jobs.store.check()
    for name in ("read", "read_tagged", "write", "write_if", "delete", "objects"):
        call = getattr(service.jobs.store.backend, name)
        counted = lambda *a, call=call: calls.update([lines]) or call(*a)  # noqa: E731
        monkeypatch.setattr(service.jobs.store.backend, name, counted)
    body = {"input": "a", "max_output_tokens": 1}  # a response is usually stored
    for lines in (1, 2, 40):
        content = "\n".join(line(n, body, "/v1/responses") for n in range(lines))
        id = create(service, content, endpoint="/v1/responses")
        jobs.work(service)
        assert len(outputs(service, id)[0]) == lines
    assert calls[2] == calls[40]


def test_the_app_starts_a_batch_from_an_object_once(receiver, serve, tmp_path):
    service = serve()
    app = PluginApp(lambda: service.app, lambda: service.jobs, CallContext(), Caller(LAMBDA))
    (tmp_path / "in.jsonl").write_text("\n".join([line("a"), "{", line("b", jobs.ASK, jobs.CHAT)]))
    urls = [(tmp_path / each).as_uri() for each in ("in.jsonl", "out/in.jsonl")]
    first, again = (app.submit_batch(*urls, {"webhook": receiver.url}, "etag") for _ in range(2))
    for _ in range(2):
        jobs.work(service)
    (event,) = receiver.accepted()
    assert (again["id"], event["data"]) == (first["id"], app.job(first["id"]))
    assert (event["type"], event["data"]["output_file_id"]) == ("batch.completed", urls[1])
    assert names(batches.parsed((tmp_path / "out/in.jsonl").read_text())) == ["a", None, "b"]


def test_the_sweep_deletes_all_that_a_batch_has_left(service, skip):
    create(service, text(5))
    jobs.work(service)
    skip(8 * 24 * 3600)
    sweep.sweep(service.jobs)
    assert {key.split("/")[1] for key in stored(service, "")} == {"turns", "probe"}
