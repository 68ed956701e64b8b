"""`quickthaw batch`."""

import codecs
import json
import os

import pytest

from quickthaw import QuickthawError
from quickthaw.artifact.stores import open_store
from quickthaw.config import LoadConfig
from quickthaw.handlers.app.models.served import Loaded
from quickthaw.handlers.cli.batch import _output
from quickthaw.handlers.jobs.batches import creation, resuming
from quickthaw.handlers.jobs.batches.parts import Parts
from quickthaw.handlers.jobs.fingerprints import fingerprint
from quickthaw.handlers.jobs.service import JobService
from quickthaw.loading import Loader
from support import (
    COMMAND,
    HELLO,
    batches,
    calls,
    cli,
    hosts,
    jobs,
    models,
    refusal,
    scoring,
    servers,
)
from support.batches import parsed

DRAWN = {"model": "any", "messages": HELLO, "regex": "[a-z]{12}", "temperature": 5}


def line(name, body=DRAWN, url=jobs.CHAT):
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": body})


def answers(results):
    return [each["response"]["body"]["choices"][0]["message"]["content"] for each in results]


def test_each_line_has_its_result_in_order_and_a_bad_one_fails_alone(qwen2, tmp_path):
    lines = [
        line("é"),
        "  ",
        '{"custom_id": "cut',
        line("long", {"prompt": "a" * 900}, "/v1/completions"),
        line("route", url="/v1/embeddings"),
        line("huge", {"prompt": "a" * (9 << 20)}),
        line("response", {"input": "Hi", "choice": ["a"]}, "/v1/responses"),
        line("é"),
    ]
    (file := tmp_path / "in.jsonl").write_bytes(codecs.BOM_UTF8 + "\r\n".join(lines).encode())
    done = cli("batch", file, "--model", qwen2)
    results = parsed(done.stdout)
    names = ["é", None, "long", "route", None, "response", "é"]
    assert [each["custom_id"] for each in results] == names
    assert [each["error"]["line"] for each in results if not each["response"]] == [3, 4, 5, 6]
    assert results[1]["error"]["message"].startswith("line 3: the line is not valid JSON")
    assert results[1]["error"]["message"].endswith(": column 15); correct it")
    assert len(set(answers([results[0], results[-1]]))) == 2
    assert "3 of 7 lines answered" in done.stderr


def test_a_batch_resumes_after_a_kill(qwen2, tmp_path, monkeypatch):
    monkeypatch.setenv("QUICKTHAW_LEASE_SECONDS", "1")
    quick = [line(str(n), DRAWN | {"regex": "[a-z]{2}", "logprobs": True}) for n in range(3)]
    (file := tmp_path / "in.jsonl").write_text("\n".join([*quick, line("slow")]))
    command, (variables, _) = ["batch", file, "--model", qwen2], hosts.token_gate(tmp_path)
    with servers.running([*COMMAND, *command], log := tmp_path / "log", env=os.environ | variables):
        servers.wait_until(lambda: log.read_text().count("batch_req") == 3)
    before = [
        json.loads(each[each.index("{") :]) for each in log.read_text().split("\n") if "{" in each
    ]
    cli(*command, "--out", tmp_path / "out.jsonl")
    after = parsed((tmp_path / "out.jsonl").read_text())
    assert (after[:3], len(answers(after)[3])) == (before, 12)
    assert answers(parsed(cli(*command, "--run", "again").stdout))[3] != answers(after)[3]


def test_a_rerun_repeats_failures_and_another_types_answers_and_takes_no_servers_job(
    qwen2, service, tmp_path
):
    id = jobs.submit(service)
    (file := tmp_path / "in.jsonl").write_text(line("a"))
    assert "every line" in cli("batch", file, "--model", qwen2, "--context", 8, ok=False).stderr
    assert answers(parsed(cli("batch", file, "--model", qwen2).stdout))
    assert jobs.fetch(service, id)["status"] == "queued"
    command = ["batch", file, "--model", qwen2, "--queue", tmp_path / "queue", "--quant"]
    assert cli(*command, "q8_0").stdout != cli(*command, "q4_0").stdout


def test_a_rerun_keeps_only_answers_of_the_same_artifact_and_settings(checkpoint, tmp_path):
    (file := tmp_path / "in.jsonl").write_text(line("a"))

    def resumed(*flags):
        out = ["--out", tmp_path / "out", "--json", "--queue", tmp_path / "queue"]
        return json.loads(cli("batch", file, "--model", checkpoint, *out, *flags).stdout)["resumed"]

    assert [resumed(), resumed("--threads", 1), resumed("--context", 99)] == [0, 1, 0]
    models.edit_json(checkpoint / "config.json", rms_norm_eps=0.1)
    assert resumed() == 0


def test_answers_of_workers_are_kept_only_while_the_workers_are_the_same(serve):
    text = line("a", {"prompt": "a", "ignore_eos": True}, "/v1/completions")

    def run(worker):
        (result,) = batches.as_the_command_line(worker, text, lambda: jobs.work(worker))
        return json.loads(result.response)["body"]["usage"]["completion_tokens"], result.is_reused

    outcomes = [run(serve(DEFAULT_MAX_TOKENS=tokens)) for tokens in (2, 2, 3, 3)]
    assert outcomes == [(2, 0), (2, 1), (3, 0), (3, 1)]


def test_an_edited_file_reuses_its_other_lines_even_after_a_run_that_was_stopped(service):
    def run(*names):
        text = "\n".join(map(line, names))
        return batches.as_the_command_line(service, text, lambda: jobs.work(service))

    first = run("a", "a", "b")
    stopped = resuming.start(service.jobs, iter([f"{line('a')}\n{line('a')}".encode()]), "name")
    second = run("new", "a", "a", "a")
    assert [each.is_reused for each in second] == [False, True, True, False]
    assert [each.response for each in second[1:3]] == [each.response for each in first[:2]]
    with pytest.raises(QuickthawError, match="a later run of this command has taken it over"):
        list(resuming.results(service.jobs, stopped))


def test_a_run_has_every_result_though_a_worker_dies_after_its_last_save(
    service, monkeypatch, skip
):
    def save_and_die(*arguments):
        save(*arguments)
        raise RuntimeError  # which loses the attempt, as a death does

    monkeypatch.setattr(creation, "CHUNK_LINES", 1)
    batch, save = resuming.start(service.jobs, iter([batches.text(2).encode()]), "name"), Parts.save
    with monkeypatch.context() as patch:
        patch.setattr(Parts, "save", save_and_die)
        jobs.work(service, most=1)
    for _ in range(2):  # the other chunk ends the batch, and then the first is cancelled
        jobs.work(service)
        skip(100)
    assert [bool(each.response) for each in resuming.results(service.jobs, batch)] == [True] * 2


def test_a_line_has_its_own_webhook_once_and_with_the_same_answer(
    receiver, service, monkeypatch, skip
):
    hooks = {"a": receiver.url, "b": None, "c": "http://127.0.0.2"}
    text = "\n".join(line(name, DRAWN | {"webhook": url}) for name, url in hooks.items())
    batch = resuming.start(service.jobs, iter([text.encode()]), "name")
    with monkeypatch.context() as patch:
        patch.setattr(Parts, "save", lambda *_: 1 / 0)  # so that the lines run twice
        jobs.work(service)
    for _ in range(3):
        skip(30)
        jobs.work(service)
    first, second, third = resuming.results(service.jobs, batch)
    (delivery,) = receiver.deliveries
    job, response = json.loads(delivery.body)["data"], json.loads(first.response)
    assert (job["id"], job["result"]) == (response["request_id"], response["body"])
    assert (second.error, json.loads(third.error)["code"]) == (None, "invalid_webhook")


def test_each_setting_that_changes_answers_changes_the_fingerprint(qwen2, monkeypatch):
    def current(**options):
        loader = Loader(str(qwen2), LoadConfig.read(**options))
        (model := loader.start(loader.finder.find())).wait()
        return fingerprint(Loaded(loader, model))

    seen = [current(), current(kv_type="int8"), current(context=99), current(quant="q4_0")]
    monkeypatch.setenv("QUICKTHAW_LEASE_SECONDS", "5")
    assert current(threads=1, kv_type="float16") == seen[0]
    for name in ("MAX_TOKENS", "DEFAULT_MAX_TOKENS", "CONTROL_TOKENS", "OF_A_PLUGIN"):
        monkeypatch.setenv(f"QUICKTHAW_{name}", "1")
        seen.append(current())
    assert len(set(seen)) == len(seen)


def test_a_second_run_is_refused_the_output_of_a_live_one_and_not_of_a_dead_one(tmp_path):
    (tmp_path / "in.jsonl").write_text(line("a"))
    (tmp_path / ".out.unfinished").write_text("left by a killed run")
    command = ["batch", tmp_path / "in.jsonl", "--queue", tmp_path / "queue", "--out"]
    with _output(str(out := tmp_path / "out")) as output:
        output.write(b"first")
        output.flush()
        assert "another command is writing" in refusal(*command, out)
    assert (out.read_text(), list(tmp_path.glob(".out*"))) == ("first", [])


def test_a_batch_reads_and_writes_s3_and_uses_remote_workers(
    qwen2, s3_store, sqs, tmp_path, monkeypatch
):
    monkeypatch.setenv("QUICKTHAW_STORE", s3_store)
    monkeypatch.setenv("QUICKTHAW_QUEUE", jobs.new_queue(sqs))
    store = open_store(s3_store)
    store.write("in.jsonl", "".join(line(str(n)) + "\n" for n in range(12)).encode())
    with servers.running([*COMMAND, "worker", qwen2], tmp_path / "log") as worker:
        cli("batch", f"{s3_store}/in.jsonl", "--out", f"{s3_store}/out.jsonl")
        worker.terminate()
        assert worker.wait(60) == 0
    results = parsed(store.read("out.jsonl").decode())
    assert [each["custom_id"] for each in results] == list(map(str, range(12)))
    assert len(set(answers(results))) == 12


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["array", "--queue", "q"], "each request on one line"),
        (["in.jsonl"], "give --model"),
        (["absent", "--queue", "q"], "cannot read absent"),
        (["empty", "--queue", "q"], "has no lines"),
        (["in.jsonl", "--queue", "q", "--out", "in.jsonl"], "the input itself"),
        (["in.jsonl", "--queue", "q", "--out", "absent/out"], "cannot write to absent"),
        (["in.jsonl", "--queue", "sqs://a.fifo"], "no standard queue"),
    ],
)
def test_bad_files_and_flags_are_refused_with_their_cause(
    tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.jsonl").write_text(line("a"))
    (tmp_path / "array").write_text(f"[\n{line(1)}\n]")
    (tmp_path / "empty").write_text("\n")
    assert message in refusal("batch", *arguments)


def test_the_jobs_of_lines_with_webhooks_sort_by_age(receiver, service, skip):
    before = jobs.submit(service)
    skip(1)
    text = "\n".join(line(str(n), jobs.ASK | {"webhook": receiver.url}) for n in range(6))
    batch = resuming.start(service.jobs, iter([text.encode()]), "name")
    jobs.work(service)
    ids = [json.loads(e.response)["request_id"] for e in resuming.results(service.jobs, batch)]
    skip(1)
    times = [each.partition("_")[2] for each in (before, *ids, jobs.submit(service))]
    assert times == sorted(times)


def test_a_worker_routes_a_bare_line_by_its_model_though_the_submitter_has_none(tmp_path):
    service = calls.service_of(scoring.classifier(tmp_path / "model", ["a", "b"]))
    submitter = JobService(None, service.jobs.queue.url, service.jobs.store.backend.url)
    batch = resuming.start(submitter, iter([b'{"body": {"input": "a"}}']), "name")
    jobs.work(service)
    (result,) = resuming.results(submitter, batch)
    assert json.loads(result.response)["body"]["data"][0]["label"] in ("a", "b")
