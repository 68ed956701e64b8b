"""Several models and LoRA adapters behind one service."""

import gc
import json
import random
import re
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import quickthaw
from quickthaw.artifact.manifest import Manifest
from quickthaw.handlers import aws_lambda, process
from quickthaw.handlers.api import Request, Service
from quickthaw.handlers.app.models.pool import Pool
from quickthaw.handlers.app.models.served import ServedModels
from quickthaw.handlers.app.models.settings import read_catalog
from quickthaw.handlers.cli import arguments
from quickthaw.handlers.cli.model_flags import catalog_of
from quickthaw.handlers.jobs.batches import chunk, resuming
from quickthaw.infra import template
from quickthaw.restore.download import Download
from quickthaw.restore.packed_model import PackedModel
from support import (
    HELLO,
    adapters,
    api_key,
    api_keys,
    batches,
    cli,
    embedding,
    hosts,
    jobs,
    models,
    serving,
)
from support.jobs import CHAT, send
from support.whisper import tiny_whisper

ASK = {"messages": HELLO, "max_tokens": 6, "temperature": 0, "ignore_eos": True, "logprobs": True}
FILE = """
a: ./a
b: ./b
c: ./c
x: {base: a, lora: ./x}
y: {base: a, lora: ./y}
z: {base: b, lora: ./x}
"""
BASES = {"x": ("a", "x"), "y": ("a", "y"), "z": ("b", "x")}
ROOM_FOR_TWO = str(56 / 1024)  # each tiny model counts as about 20 MB


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for seed, name in enumerate("abc"):
        models.save(folder / name, "qwen2", seed=seed)
    for seed, name in enumerate("xy"):
        adapters.train(folder / "a", folder / name, seed)
    (folder / "models.yaml").write_text(FILE)
    return folder


@pytest.fixture
def alone(folder, tmp_path):
    """Returns the logprobs of a model's or an adapter's answer, from Python."""

    def answer(name):
        base, lora = BASES.get(name, (name, None))
        model = quickthaw.load(folder / base, store=tmp_path / "other store")
        options = {"max_tokens": 6, "temperature": 0, "ignore_eos": True, "logprobs": 0}
        return model.chat(HELLO, lora=lora and model.load_lora(folder / lora), **options).logprobs

    return answer


@pytest.fixture
def service(folder):
    return serve(models=str(folder / "models.yaml"))


def serve(**settings):
    return Service(ServedModels(read_catalog(**settings)))


def logprobs(reply):
    return reply["choices"][0]["logprobs"]["content"]


def ask(service, name, **headers):
    status, reply, _ = send(service, CHAT, ASK | {"model": name}, headers)
    return reply if status == 200 else (status, reply["error"]["code"])


def listed(service, **headers):
    return {each["id"]: each for each in send(service, "/v1/models", None, headers)[1]["data"]}


def warm(service):
    return [name for name, each in listed(service).items() if each["warm"]]


def test_under_mixed_load_each_answers_as_it_does_alone_and_the_unloaded_are_freed(
    folder, alone, monkeypatch, soak
):
    expected = {name: alone(name) for name in "abcxyz"}
    assert len(set(map(str, expected.values()))) == 6
    monkeypatch.setenv("QUICKTHAW_MODELS_GB", ROOM_FOR_TWO)
    service, runtimes = serve(models=str(folder / "models.yaml")), []
    assemble = quickthaw.loading.Loader._assemble

    def watched(*given):
        runtimes.append(weakref.ref((model := assemble(*given)).runtime))
        return model

    monkeypatch.setattr(quickthaw.loading.Loader, "_assemble", watched)
    names = random.Random(0).choices(list(expected), k=60 * soak)
    with ThreadPoolExecutor(6) as clients:
        replies = list(clients.map(lambda name: ask(service, name), names))
    assert [each["model"] for each in replies] == names
    assert list(map(logprobs, replies)) == list(map(expected.get, names))
    gc.collect()
    assert sum(bool(each()) for each in runtimes) == 2 < len(runtimes)


def test_models_load_at_first_use_and_leave_by_least_recent_use(folder, monkeypatch):
    monkeypatch.setenv("QUICKTHAW_MODELS_GB", ROOM_FOR_TWO)
    service = serve(models=str(folder / "models.yaml"))
    assert (warm(service), send(service, "/ready")[0]) == ([], 200)
    assert [each["parent"] for each in listed(service).values()] == [None] * 3 + list("aab")
    colds = []
    for name in "zaxac":
        colds.append(ask(service, name)["quickthaw"]["cold"])
        for each in service.models._deployments():
            each.first().wait()
    assert (colds, warm(service)) == ([True, True, True, False, True], ["a", "c", "x"])


def test_a_model_that_is_loading_stalls_no_other(service, monkeypatch):
    ask(service, "a")
    has_begun, may_go, documents = threading.Event(), threading.Event(), Download.documents

    def stuck_once(download):
        if not has_begun.is_set():
            has_begun.set()
            may_go.wait(60)
        return documents(download)

    monkeypatch.setattr(Download, "documents", stuck_once)
    with ThreadPoolExecutor(1) as client:
        slow = client.submit(ask, service, "b")
        has_begun.wait(60)
        assert [ask(service, name)["model"] for name in "acx"] == list("acx")
        assert not slow.done()
        may_go.set()
        assert slow.result()["model"] == "b"


@pytest.mark.parametrize("source", ["names", "file"])
def test_a_context_for_all_is_the_most_that_each_gets(folder, tmp_path, source):
    whisper = tiny_whisper(tmp_path / "whisper")
    short = str(models.save(tmp_path / "short", "qwen2", max_position_embeddings=48))
    names = {"long": str(folder / "a"), "short": short, "whisper": str(whisper)}
    (tmp_path / "models.json").write_text(
        json.dumps(names | {"own": {"model": short, "context": 99}})
    )
    given = (
        {"names": [*names.values()]} if source == "names" else {"models": f"{tmp_path}/models.json"}
    )
    served = ServedModels(read_catalog(**given, options={"context": 64}))

    def context(entry):
        with served.load(entry, threading.Event()) as loaded:
            return loaded.model.context

    entries = served.catalog.entries()
    assert list(map(context, entries[:3])) == [64, 48, quickthaw.load(whisper).context]
    for own in entries[3:]:
        with pytest.raises(quickthaw.InvalidRequest, match="context is 48 tokens, not 99"):
            context(own)


class Relay(quickthaw.TaskRoute):
    """Asks the model `then` while its own model is still answering."""

    task = "generate"

    def parse(self, body):
        return quickthaw.TaskCall({"prompts": ["a"], "options": {"max_tokens": 2}})

    def reply(self, body, results):
        return results.app.execute(CHAT, ASK | {"model": body["then"]})


@pytest.mark.parametrize(("gigabytes", "status"), [(ROOM_FOR_TWO, 200), (str(30 / 1024), 503)])
def test_a_route_that_asks_another_model_never_waits_for_its_own(
    folder, offer, monkeypatch, gigabytes, status
):
    offer("routes", "POST /relay", Relay)
    monkeypatch.setenv("QUICKTHAW_MODELS_GB", gigabytes)
    service = serve(models=str(folder / "models.yaml"))
    asked = process.in_background(lambda: send(service, "/relay", {"model": "a", "then": "b"}))
    got, reply, _ = asked.result(30)
    assert (got, "raise QUICKTHAW_MODELS_GB" in str(reply)) == (status, status == 503)
    assert ask(service, "b")["model"] == "b"


def test_a_name_chooses_only_among_those_listed(folder, service):
    assert [ask(service, name)["model"] for name in (None, "", "b")] == ["a", "a", "b"]
    for name in ("gpt-4o", str(folder / "c"), "A", "\ud800"):
        assert ask(service, name) == (404, "model_not_found")
    assert ask(service, 7)[0] == 400
    assert send(service, "/v1/models/y")[1]["parent"] == "a"
    single = serve(names=[str(folder / "a")])
    assert ask(single, "gpt-4o")["model"] == str(folder / "a")


def test_a_model_can_be_limited_to_some_callers(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("QUICKTHAW_API_KEYS", api_keys(ann="a", bob="b"))
    content = {
        "a": {"model": str(folder / "a"), "callers": ["ann"]},
        "x": {"base": "a", "lora": str(folder / "x")},
        "b": str(folder / "b"),
    }
    (tmp_path / "models.json").write_text(json.dumps(content))
    service = serve(models=str(tmp_path / "models.json"))
    ann, bob = ({"x-api-key": api_key(name)} for name in "ab")
    assert (list(listed(service, **ann)), list(listed(service, **bob))) == (list("axb"), ["b"])
    assert (ask(service, None, **ann)["model"], ask(service, None, **bob)["model"]) == ("a", "b")
    for name in "ax":
        assert (
            ask(service, name, **bob)
            == ask(service, name, **bob, **jobs.ASYNC)
            == (404, "model_not_found")
        )
    assert b'model="a"' not in service.handle(Request("GET", "/metrics", bob, bytes)).body
    assert b'model="a"' in service.handle(Request("GET", "/metrics", ann, bytes)).body


def test_a_line_of_a_batch_cannot_use_a_model_that_its_caller_may_not(
    folder, tmp_path, monkeypatch
):
    monkeypatch.setenv("QUICKTHAW_API_KEYS", api_keys(ann="a", bob="b"))
    content = {"a": {"model": str(folder / "a"), "callers": "ann"}, "b": str(folder / "b")}
    (file := tmp_path / "models.json").write_text(json.dumps(content))
    service, bob = serve(models=str(file)), {"x-api-key": api_key("b")}
    lines = [batches.line(name, ASK | {"model": name}, CHAT) for name in "ab"]
    id = batches.create(service, "\n".join(lines), bob, endpoint=CHAT)
    jobs.work(service)
    (answered,), (refused,) = batches.outputs(service, id, bob)
    assert answered["response"]["body"]["model"] == "b"
    assert (refused["custom_id"], refused["error"]["code"]) == ("a", "model_not_found")


def test_no_reply_names_a_model_that_its_caller_may_not_use(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("QUICKTHAW_API_KEYS", api_keys(ann="a", bob="b"))
    ann, bob = ({"x-api-key": api_key(name)} for name in "ab")
    content = {"secret": {"model": str(folder / "a"), "callers": "ann"}}
    (file := tmp_path / "models.json").write_text(json.dumps(content))
    status, reply, _ = send(serve(models=str(file)), CHAT, ASK | {"model": "any"}, bob)
    assert (status, "secret" in str(reply)) == (404, False)

    content["x"] = {"base": "secret", "lora": str(folder / "x"), "callers": "ann, bob"}
    file.write_text(json.dumps(content))
    service = serve(models=str(file))
    assert [listed(service, **key)["x"]["parent"] for key in (ann, bob)] == ["secret", None]
    assert "secret" not in str(ask(service, "x", **bob))


def test_a_job_records_its_model_and_only_that_answers_it(folder, service, alone, skip_backoff):
    id = jobs.submit(service, ASK | {"model": "y"})
    assert (jobs.fetch(service, id)["model"], warm(service)) == ("y", [])
    single = serve(names=[str(folder / "a")])
    assert single.jobs.queue.url == service.jobs.queue.url
    jobs.work(single)
    assert jobs.fetch(service, id)["status"] == "queued"
    skip_backoff()
    jobs.work(service)
    assert logprobs(jobs.fetch(service, id)["result"]) == alone("y")
    own = jobs.submit(single, ASK | {"model": "gpt-4o"})
    jobs.work(single)
    assert jobs.fetch(single, own)["model"] == str(folder / "a")


def test_a_job_for_a_server_of_one_model_survives_the_addition_of_others(folder, service, alone):
    single = serve(names=[str(folder / "a")])
    id = jobs.submit(single, ASK | {"model": "gpt-4o"})
    jobs.work(service)
    assert logprobs(jobs.fetch(single, id)["result"]) == alone("a")


def test_a_worker_of_one_model_leaves_a_batch_s_lines_for_another(
    folder, service, alone, skip_backoff
):
    single, line = serve(names=[str(folder / "a")]), json.dumps({"body": ASK | {"model": "b"}})
    batch = resuming.start(service.jobs, iter([line.encode()]), "name")
    jobs.work(single)
    assert not service.jobs.find(batch.caller, batch.id).ended
    skip_backoff()
    jobs.work(service)
    (result,) = resuming.results(service.jobs, batch)
    assert logprobs(json.loads(result.response)["body"]) == alone("b")


@pytest.fixture
def skip_backoff(monkeypatch):
    def skip():
        now = time.time
        monkeypatch.setattr(time, "time", lambda: now() + 1000)

    return skip


def test_a_model_that_cannot_load_fails_only_its_own_requests_and_jobs(folder, skip_backoff):
    service = serve(names=[str(folder / "a"), "./absent"])
    status, reply, _ = send(service, CHAT, ASK | {"model": "./absent"})
    assert (status, "absent" in reply["error"]["message"]) == (500, True)
    assert ask(service, None)["model"] == str(folder / "a")
    id = jobs.submit(service, ASK | {"model": "./absent"})
    for _ in range(6):
        jobs.work(service)
        skip_backoff()
    batch = batches.create(service, batches.line("a", batches.SHORT | {"model": "./absent"}))
    jobs.work(service)
    _, (line,) = batches.outputs(service, batch)
    for error in (jobs.fetch(service, id)["error"], line["error"]):
        assert error["code"] == "model_not_loaded"
        assert re.fullmatch(r"(line 1: )?the model could not load; [\w' ,]+", error["message"])


def test_a_batch_gives_the_cause_at_once_for_an_adapter_that_cannot_load(folder, tmp_path):
    lines = [{"body": ASK | {"model": name}} for name in ("sql", None)]
    (file := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    output = cli("batch", file, "--model", folder / "a", "--lora", "sql=./typo").stdout
    failed, answered = map(json.loads, output.splitlines())
    assert re.search("sql cannot load: .*typo", failed["error"]["message"])
    assert answered["response"]["status_code"] == 200


def test_a_batch_has_several_models_and_resumes(folder, alone, tmp_path):
    lines = [{"custom_id": name, "body": ASK | {"model": name}} for name in ("b", "x", "gpt-4o")]
    (file := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    first, second = (cli("batch", file, "--models", folder / "models.yaml") for _ in range(2))
    *answered, refused = map(json.loads, first.stdout.splitlines())
    assert [logprobs(each["response"]["body"]) for each in answered] == [alone("b"), alone("x")]
    assert refused["error"]["code"] == "model_not_found"
    assert (second.stdout, "2 reused" in second.stderr) == (first.stdout, True)


def test_a_line_waits_for_the_model_that_checks_a_resumed_line(folder, monkeypatch):
    monkeypatch.setenv("QUICKTHAW_MODELS_GB", str(30 / 1024))
    service = serve(models=str(folder / "models.yaml"))
    lines = [json.dumps({"body": ASK | {"model": name}}).encode() + b"\n" for name in "ab"]
    resuming.start(service.jobs, iter(lines[:1]), "name")
    jobs.work(service)
    is_checking, is_waiting, replies = threading.Event(), threading.Event(), []
    fingerprint, execute, next_load = chunk.fingerprint, chunk.ChunkRun._execute, Pool._next

    def check(loaded):
        is_checking.set()
        assert is_waiting.wait(30)
        return fingerprint(loaded)

    def answer(*given):
        assert is_checking.wait(30)
        replies.append(reply := execute(*given))
        return reply

    def choose(pool):
        if is_checking.is_set():
            is_waiting.set()
        return next_load(pool)

    monkeypatch.setattr(chunk, "fingerprint", check)
    monkeypatch.setattr(chunk.ChunkRun, "_execute", answer)
    monkeypatch.setattr(Pool, "_next", choose)
    resuming.start(service.jobs, iter(lines), "name")
    jobs.work(service)
    assert [each.error for each in replies] == [None]


def test_serve_takes_an_adapter_and_logs_and_counts_by_model(folder, alone, tmp_path):
    import openai

    with serving.serve(tmp_path, folder / "a", "--lora", f"sql={folder / 'x'}") as server:
        client = openai.OpenAI(base_url=server.url, api_key="any")
        assert [each.id for each in client.models.list()] == [str(folder / "a"), "sql"]
        reply = client.chat.completions.create(model="sql", messages=HELLO, extra_body=ASK)
        assert logprobs(reply.to_dict()) == alone("x")
        with pytest.raises(openai.NotFoundError):
            client.chat.completions.create(model="other", messages=HELLO)
        assert server.metric('quickthaw_tokens_total{kind="completion",model="sql"}') == 6
        assert "other" not in server.get("/metrics")[1]
    assert [each.get("model") for each in server.records() if each.get("route") == CHAT] == [
        "sql",
        None,
    ]


def test_a_function_sends_an_input_to_the_task_of_its_model(folder, tmp_path, monkeypatch):
    embedder = embedding.save(tmp_path / "bert", "bert")
    (file := tmp_path / "models.yaml").write_text(f"chat: {folder / 'a'}\nsearch: {embedder}")
    monkeypatch.setenv("QUICKTHAW_MODELS", str(file))
    monkeypatch.setenv("QUICKTHAW_DEFAULT_MAX_TOKENS", "2")
    with hosts.in_this_process("", monkeypatch):
        replies = [
            aws_lambda.handler({"input": "Hi", "model": name}) for name in ("chat", "search")
        ]
    assert [each["object"] for each in replies] == ["response", "list"]


def test_the_store_is_served_as_it_changes(folder, alone, command, monkeypatch):
    monkeypatch.setenv("QUICKTHAW_REFRESH_SECONDS", "0")
    monkeypatch.setattr("quickthaw.handlers.app.models.store_catalog.LOOKUP_SECONDS", 60)
    monkeypatch.setattr("quickthaw.handlers.app.models.deployment.LOOKUP_SECONDS", 60)
    service = serve(models="store")
    assert (listed(service), ask(service, None)) == ({}, (404, "model_not_found"))
    keys = {name: command("build", folder / name, "--no-promote")["artifact"] for name in "ab"}
    for name in (keys["a"], str(folder / "c"), "org/model"):  # a request starts no build
        assert ask(service, name) == (404, "model_not_found")
    assert not listed(service)

    for name in "ab":
        command("promote", "chat", keys[name])
        assert logprobs(ask(service, "chat")) == alone(name)
    command("promote", "chat", keys["a"], "--quant", "q8_0")
    assert list(listed(service)) == ["chat", "chat:q8_0"]
    assert logprobs(ask(service, "chat:q8_0")) == alone("a")

    command("promote", "base", keys["a"])
    for name in "xy":
        command("build", "base", "--lora", f"sql={folder / name}")
        assert logprobs(ask(service, "sql")) == alone(name)
    assert listed(service)["sql"]["parent"] == "base"
    command("rm", keys["b"], "--force")
    assert ("chat" in listed(service), ask(service, "chat")) == (False, (404, "model_not_found"))


def test_an_adapter_that_moves_to_another_base_never_runs_on_the_old(folder, alone, command):
    for name in "ab":
        command("promote", name, command("build", folder / name, "--no-promote")["artifact"])
    command("build", "a", "--lora", f"sql={folder / 'y'}")
    service = serve(models="store")
    service.models.catalog.find("sql")  # it keeps this answer for a minute
    command("build", "b", "--lora", f"sql={folder / 'x'}")
    assert logprobs(ask(service, "sql")) == alone("y")
    assert logprobs(ask(serve(models="store"), "sql")) == alone("z")


@pytest.fixture
def promoted(folder, command, monkeypatch):
    """Promotes `a` to chat, with the adapter sql. Returns a function that promotes `b` instead."""
    monkeypatch.setenv("QUICKTHAW_REFRESH_SECONDS", "0")
    monkeypatch.setattr("quickthaw.handlers.app.models.deployment.LOOKUP_SECONDS", 60)
    keys = [command("build", folder / name, "--no-promote")["artifact"] for name in "ab"]
    command("promote", "chat", keys[0])
    command("promote", "other", keys[0])
    command("build", "chat", "--lora", f"sql={folder / 'x'}")
    return lambda: command("promote", "chat", keys[1])


def test_without_room_for_both_a_model_is_freed_before_its_successor_loads(promoted, monkeypatch):
    monkeypatch.setenv("QUICKTHAW_MODELS_GB", str(32 / 1024))
    service, start, was_alive = serve(models="store"), quickthaw.loading.Loader.start, []
    ask(service, "sql")  # its adapter refers to the model too
    old = weakref.ref(service.models._deployments()[0].first().runtime)

    def watched(*given):
        was_alive.append(bool(old()))
        return start(*given)

    monkeypatch.setattr(quickthaw.loading.Loader, "start", watched)
    promoted()
    assert (ask(service, "chat")["model"], was_alive) == ("chat", [False])


def test_both_models_count_while_one_replaces_the_other(promoted, monkeypatch):
    monkeypatch.setenv("QUICKTHAW_MODELS_GB", ROOM_FOR_TWO)
    service = serve(models="store")
    for name in ("other", "chat"):
        ask(service, name)
    promoted()
    ask(service, "chat")
    assert warm(service) == ["chat"]
    ask(service, "other")
    assert len(service.models._deployments()) == 2


def test_a_model_that_is_too_large_for_the_machine_unloads_no_other(service, folder, monkeypatch):
    ask(service, "a")
    quickthaw.load(folder / "b")
    monkeypatch.setattr(Manifest, "size", 1 << 50)
    monkeypatch.setattr(
        PackedModel, "sizes", property(lambda _: {"all": 1 << 50}, lambda *_: None), raising=False
    )
    assert (ask(service, "b")[0], warm(service)) == (500, ["a"])


@pytest.mark.parametrize(
    "flags", [["--models", "models.yaml"], ["./a", "b"], ["a", "--lora", "sql=x"]]
)
def test_a_package_serves_what_its_arguments_do(folder, flags, command, tmp_path, monkeypatch):
    def make(out, target, requirements, texts, report):
        for name, text in texts.items():
            (tmp_path / name).write_text(text)
        return 0

    def described(catalog):
        return [
            (e.name, e.base and e.base.name, (folder / e.source).resolve())
            for e in catalog.entries()
        ]

    monkeypatch.setattr("quickthaw.infra.package.make", make)
    monkeypatch.chdir(folder)
    expected = described(catalog_of(arguments.parse(["serve", *flags])[1]))
    command("package", *flags, "--out", tmp_path / "function.zip")
    monkeypatch.chdir(tmp_path)
    for function in ("Api", "Worker"):
        variables = template.Stack(tmp_path / "function.yaml").functions()[function]["Variables"]
        for name in ("QUICKTHAW_MODEL", "QUICKTHAW_MODELS"):
            monkeypatch.setenv(name, variables[name])
        assert described(read_catalog()) == expected
