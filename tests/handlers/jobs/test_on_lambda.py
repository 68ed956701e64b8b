"""Jobs and builds through the Lambda handler, with moto's SQS in the part of Lambda's poller."""

import errno
import json
import threading
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from quickthaw import ApiError, QuickthawError, Unavailable
from quickthaw.errors import writing_to
from quickthaw.handlers import hosting
from quickthaw.handlers.app.models.served import ServedModels
from quickthaw.handlers.app.models.settings import read_catalog
from quickthaw.handlers.aws_lambda import handler
from quickthaw.handlers.sdk import tiny
from quickthaw.plugins.build.build import Build
from quickthaw.plugins.build.leases import Lost
from support import cli, hosts, jobs, servers
from support import lambda_events as events
from support.jobs import ASK
from support.remote import NAME

SCHEDULE = {"source": "aws.events", "detail-type": "Scheduled Event", "detail": {}}


def invoke(event, seconds=60):
    return handler(event, SimpleNamespace(get_remaining_time_in_millis=lambda: seconds * 1000))


def over_http(body=None, seconds=60, **options):
    reply = invoke(events.function_url(body, **options), seconds)
    return reply["statusCode"], json.loads(reply["body"]), reply["headers"]


@pytest.fixture
def function(far, s3_store, sqs, monkeypatch):
    """Yields what polls a queue once, and returns the bodies of the messages that have to wait."""
    monkeypatch.setenv("QUICKTHAW_STORE", s3_store)
    monkeypatch.setenv("QUICKTHAW_QUEUE", queue := jobs.new_queue(sqs))
    monkeypatch.setenv("QUICKTHAW_API_KEYS", events.KEY)

    def poll(url=queue, seconds=60, wait=20):
        found = sqs.receive_message(QueueUrl=url, MaxNumberOfMessages=10, WaitTimeSeconds=wait)
        messages = {each["MessageId"]: each for each in found["Messages"]}
        source = {"eventSource": "aws:sqs", "eventSourceARN": f"arn:::::{url.split('/')[-1]}"}
        records = [
            {
                "messageId": id,
                "body": each["Body"],
                "receiptHandle": each["ReceiptHandle"],
                **source,
            }
            for id, each in messages.items()
        ]
        failures = invoke({"Records": records}, seconds)["batchItemFailures"]
        waiting = [messages.pop(each["itemIdentifier"])["Body"] for each in failures]
        for each in messages.values():
            sqs.delete_message(QueueUrl=url, ReceiptHandle=each["ReceiptHandle"])
        return waiting

    poll.queue = queue
    with hosts.in_this_process(NAME, monkeypatch):
        yield poll


@pytest.fixture
def builds(monkeypatch):
    """Lists the builds that begin. Each meets the next of `fates`, while any is left."""
    gate, upload = threading.Event(), Build.upload
    builds = SimpleNamespace(begun=[], hang=gate.wait, fates=[gate.wait])

    def fated(*arguments, **options):
        builds.begun.append(1)
        if builds.fates:
            builds.fates.pop(0)()
            raise Lost
        return upload(*arguments, **options)

    monkeypatch.setattr(Build, "upload", fated)
    yield builds
    gate.set()


def test_a_batch_reports_only_the_messages_that_must_come_again(function, receiver, sqs):
    receiver.answer = lambda: (503, {"Retry-After": "600"})
    plain = over_http(ASK, headers=events.AUTHORIZED | jobs.ASYNC)[1]["id"]
    hooked = invoke(ASK | {"webhook": receiver.url})["id"]
    sqs.send_message(QueueUrl=function.queue, MessageBody="somebody else's")
    assert sorted(function()) == [hooked, "somebody else's"]
    assert over_http(path=f"/v1/jobs/{plain}")[1]["status"] == "completed"
    names = ["ApproximateNumberOfMessages", "ApproximateNumberOfMessagesNotVisible"]
    counts = sqs.get_queue_attributes(QueueUrl=function.queue, AttributeNames=names)["Attributes"]
    assert [counts[name] for name in names] == ["0", "2"]  # it waits hidden, and is not sent anew


def test_webhooks_can_have_invocations_of_their_own(function, receiver, sqs, monkeypatch):
    monkeypatch.setenv("QUICKTHAW_WEBHOOK_QUEUE", webhooks := jobs.new_queue(sqs))
    invoke(ASK | {"webhook": receiver.url})
    assert (function(), receiver.deliveries) == ([], [])
    assert (function(webhooks), len(receiver.accepted())) == ([], 1)


def test_the_schedule_finds_a_dead_letter(function, sqs, monkeypatch):
    monkeypatch.setenv("QUICKTHAW_LEASE_SECONDS", "1")
    dead = jobs.new_queue(sqs)
    arn = sqs.get_queue_attributes(QueueUrl=dead, AttributeNames=["QueueArn"])["Attributes"]
    policy = json.dumps({"deadLetterTargetArn": arn["QueueArn"], "maxReceiveCount": 1})
    sqs.set_queue_attributes(QueueUrl=function.queue, Attributes={"RedrivePolicy": policy})
    id = over_http(ASK, headers=events.AUTHORIZED | jobs.ASYNC)[1]["id"]
    for _ in range(2):
        sqs.receive_message(QueueUrl=function.queue, VisibilityTimeout=0)
    assert sqs.receive_message(QueueUrl=dead)["Messages"][0]["Body"] == id
    servers.eventually(lambda: invoke(SCHEDULE) or function(wait=1))
    assert over_http(path=f"/v1/jobs/{id}")[1]["status"] == "completed"


def test_without_a_shared_queue_there_are_no_jobs(function, monkeypatch):
    monkeypatch.delenv("QUICKTHAW_QUEUE")
    assert over_http(ASK, headers=events.AUTHORIZED | jobs.ASYNC)[0] == 400
    with pytest.raises(QuickthawError, match="QUICKTHAW_QUEUE"):
        invoke({"Records": [{"eventSource": "aws:sqs"}]})


def miss(builds):
    hosting.service()
    servers.wait_until(lambda: builds.begun)
    status, reply, headers = over_http(ASK, seconds=0.5)
    assert (status, reply["error"]["code"], headers["Retry-After"]) == (503, "model_building", "30")


def test_a_build_that_misses_its_deadline_becomes_a_job(builds, function, monkeypatch):
    monkeypatch.setenv("QUICKTHAW_LEASE_SECONDS", "600")  # the first build must let go of it
    miss(builds)
    assert over_http(ASK, seconds=600)[1]["error"]["code"] == "model_building"
    assert function() == []
    assert (over_http(ASK)[0], len(builds.begun)) == (200, 2)


def test_an_outage_of_the_source_does_not_fail_a_build(builds, function, monkeypatch):
    def outage():
        raise Unavailable("the Hub answers 503")

    monkeypatch.setenv("QUICKTHAW_LEASE_SECONDS", "2")
    miss(builds)
    builds.fates.append(outage)
    assert len(function()) == 1
    assert function() == []
    assert over_http(ASK)[0] == 200


@pytest.mark.parametrize(("lack", "cause"), [("time", "that a worker has"), ("disk", "no space")])
def test_a_build_that_cannot_fit_fails_once(
    builds, function, command, caplog, request, lack, cause
):
    def use_up_the_time():
        timers = (each for each in threading.enumerate() if isinstance(each, threading.Timer))
        (timer,) = (each for each in timers if 500 < each.interval < 600)
        clock.now += timer.interval
        timer.function()
        builds.hang()

    def fill_the_disk():
        with writing_to(Path("/tmp")):
            raise OSError(errno.ENOSPC, "No space left on device")

    miss(builds)
    clock = request.getfixturevalue("clock")  # only now, since the miss needs its deadline to pass
    builds.fates.append(use_up_the_time if lack == "time" else fill_the_disk)
    assert function(seconds=600) == []
    for _ in range(2):
        status, reply, _ = over_http(ASK)
        assert (status, "`quickthaw build`" in reply["error"]["message"]) == (500, True)
    assert (len(builds.begun), cause in caplog.text) == (2, True)
    command("build", NAME)
    assert over_http(ASK)[0] == 200


def test_a_worker_that_still_has_a_deleted_model_builds_it_again(function, s3_store, monkeypatch):
    key = over_http(ASK)[1]["system_fingerprint"]
    cli("rm", key, "--force", "--store", s3_store)
    monkeypatch.setenv("QUICKTHAW_BUILD_AS_JOB", "on")
    with pytest.raises(
        ApiError, match="being built"
    ):  # as in a cold instance of the public function
        ServedModels(
            catalog := read_catalog(), partial(hosting._permit_build, catalog)
        ).only.first()
    assert function() == []
    assert key in cli("ls", "--store", s3_store).stdout


def test_a_missing_draft_is_left_to_a_job_too(function, builds, s3_store, tmp_path, monkeypatch):
    builds.fates.clear()
    draft = tiny.checkpoint(tmp_path / "draft")
    cli("build", model := tiny.checkpoint(tmp_path / "model", {"num_hidden_layers": 1}))
    monkeypatch.setenv("QUICKTHAW_MODEL", str(model))
    monkeypatch.setenv("QUICKTHAW_DRAFT", str(draft))
    monkeypatch.setenv("QUICKTHAW_BUILD_AS_JOB", "on")
    monkeypatch.setattr("quickthaw.plugins.decoding.draft_model._RETRY_SECONDS", 0)
    public = ServedModels(catalog := read_catalog(), partial(hosting._permit_build, catalog))
    loaded = public.only.first()
    builds.begun.clear()
    for _ in range(2):
        with pytest.raises(QuickthawError, match="being built"):
            loaded.wait_for_draft()
    assert builds.begun == []
    assert function() == []
    loaded.wait_for_draft()
    assert builds.begun == [1]
    assert loaded.runtime.scheduler.speculator.draft_model.runner
