"""Webhooks in both directions. Every connection goes to a server of the test's own."""

import json
import socket
import threading
import time
from datetime import UTC, datetime, timedelta
from email.utils import formatdate
from ipaddress import ip_address

import openai
import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from quickthaw import QuickthawError
from quickthaw.handlers import addresses
from quickthaw.handlers.api import Service
from quickthaw.handlers.app.models.served import ServedModels
from quickthaw.handlers.app.models.settings import read_catalog
from quickthaw.handlers.jobs.consumer import Consumer
from quickthaw.handlers.jobs.sweep import sweep
from quickthaw.handlers.jobs.webhooks import Webhooks
from support import api_key, api_keys, calls, jobs, scoring, servers
from support.jobs import ASK, CHAT, fetch, secret, send, submit, work

HOUR = 3600


def deliver(service, url, **headers):
    id = submit(service, ASK | {"webhook": url}, **headers)
    work(service)
    return id


def test_other_peoples_libraries_verify_a_delivery_under_both_secrets(receiver, serve):
    service = serve(WEBHOOK_SECRET=f"{secret('a')},{secret('b')}")
    status, job, _ = send(service, CHAT, ASK | {"webhook": receiver.url + "/é?a=1"})
    work(service)
    ((body, headers, *_),) = receiver.deliveries
    event = Webhook(secret("a")).verify(body, headers)
    client = openai.OpenAI(api_key="x", base_url=servers.nowhere(), webhook_secret=secret("b"))
    assert client.webhooks.unwrap(body, headers).data.id == job["id"]
    with pytest.raises(WebhookVerificationError):
        Webhook(secret("c")).verify(body, headers)
    job = fetch(service, job["id"])
    assert (status, job.pop("webhook")["status"]) == (202, "delivered")
    assert (event["type"], event["data"]) == ("job.completed", job)
    assert datetime.fromisoformat(event["timestamp"]).timestamp() == job["ended_at"]


def test_a_caller_with_a_secret_of_its_own_gets_no_other(receiver, serve):
    service = serve(API_KEYS=api_keys(ann="a"), WEBHOOK_SECRET=f"{secret('a')},ann:{secret('b')}")
    deliver(service, receiver.url, authorization=f"Bearer {api_key('a')}")
    Webhook(secret("b")).verify(*receiver.deliveries[0][:2])
    assert " " not in receiver.deliveries[0].headers["webhook-signature"]


@pytest.mark.parametrize("text", ["hunter2", "whsec_c2hvcnQ=", "whsec_" + "*" * 40])
def test_an_unusable_signing_secret_is_refused(monkeypatch, text):
    monkeypatch.setenv("QUICKTHAW_WEBHOOK_SECRET", text)
    with pytest.raises(QuickthawError, match="openssl rand") as raised:
        Webhooks().secrets.pairs()
    assert text not in str(raised.value)


@pytest.mark.parametrize("loses_messages", [False, True])
def test_a_webhook_outlasts_a_24_hour_outage_of_its_receiver(receiver, serve, skip, loses_messages):
    back_at = time.time() + 24 * HOUR
    receiver.answer = lambda: (200 if time.time() > back_at else 503, {})
    id = deliver(serve(), receiver.url)
    while (webhook := fetch(service := serve(), id)["webhook"])["status"] == "pending":
        skip(webhook["next_at"] - time.time() + 70)
        if loses_messages:
            service.jobs.queue.delete(*service.jobs.queue.receive(1, 1))
            sweep(service.jobs)
        work(service)
    assert webhook["status"] == "delivered"
    assert [each["status"] for each in webhook["attempts"]] == [503] * 9 + [200]
    assert len({(each.headers["webhook-id"], each.body) for each in receiver.deliveries}) == 1
    assert all(abs(e.at - int(e.headers["webhook-timestamp"])) < 9 for e in receiver.deliveries)


def test_deliveries_end_after_three_days_and_can_be_asked_for_again(receiver, service, skip):
    receiver.answer = lambda: (0, {})
    id = deliver(service, receiver.url)
    while (webhook := fetch(service, id)["webhook"])["status"] == "pending":
        skip(webhook["next_at"] - time.time() + 2)
        work(service)
    first, *_, last = webhook["attempts"]
    assert (webhook["status"], "could not be reached" in last["error"]) == ("failed", True)
    assert 65 < (last["at"] - first["at"]) / HOUR < 85
    receiver.answer = lambda: (204, {})
    assert send(service, f"/v1/jobs/{id}/redeliver", b"")[1]["webhook"]["status"] == "pending"
    work(service)
    assert fetch(service, id)["webhook"]["status"] == "delivered"


@pytest.mark.parametrize("as_date", [False, True])
def test_a_receivers_retry_after_is_honoured(receiver, service, skip, as_date):
    header = formatdate(time.time() + 900, usegmt=True) if as_date else "900"
    receiver.answer = lambda: (429, {"Retry-After": header})
    id = deliver(service, receiver.url)
    skip(850)
    service.jobs.queue.send(id, "a duplicate")
    work(service)
    assert len(receiver.deliveries) == 1
    skip(60)
    work(service)
    assert len(receiver.deliveries) == 2


def test_a_redelivery_outlives_a_late_worker_and_the_loss_of_its_message(receiver, service, skip):
    id = deliver(service, receiver.url)
    send(service, f"/v1/jobs/{id}/redeliver", b"")
    service.jobs.store.close(service.jobs.queue_id, id)
    service.jobs.queue.delete(*service.jobs.queue.receive(1, 1))
    skip(70)
    sweep(service.jobs)
    work(service)
    assert len(receiver.accepted()) == 2


def test_410_ends_the_deliveries(receiver, service):
    receiver.answer = lambda: (410, {})
    assert fetch(service, deliver(service, receiver.url))["webhook"]["status"] == "failed"


def test_no_redirect_is_followed(receiver, service):
    with jobs.receiver() as other:
        receiver.answer = lambda: (307, {"Location": other.url})
        (attempt,) = fetch(service, deliver(service, receiver.url))["webhook"]["attempts"]
    assert (other.deliveries, "no redirect" in attempt["error"]) == ([], True)


def test_a_cancelled_job_is_announced(receiver, service):
    id = submit(service, ASK | {"webhook": receiver.url})
    assert send(service, f"/v1/jobs/{id}/redeliver", b"")[0] == 400
    send(service, f"/v1/jobs/{id}/cancel", b"")
    work(service)
    assert [event["type"] for event in receiver.accepted()] == ["job.cancelled"]


@pytest.mark.parametrize("has_own_queue", [False, True])
def test_a_slow_receiver_holds_up_no_job(receiver, serve, tmp_path, has_own_queue):
    service = serve(WEBHOOK_QUEUE=tmp_path / "webhooks" if has_own_queue else "")
    answering = threading.Event()
    receiver.answer = lambda: answering.wait(60) and (200, {})
    ids = [submit(service, ASK | {"webhook": receiver.url}) for _ in range(5)]
    (consumer := Consumer(service.jobs, service.app, 1)).start()
    servers.wait_until(lambda: all(fetch(service, id)["result"] for id in ids))
    assert not any(fetch(service, id)["webhook"]["attempts"] for id in ids)
    answering.set()
    servers.wait_until(lambda: len(receiver.accepted()) == 5)
    consumer.stop(5)


def test_a_silent_receiver_is_given_up_on(receiver, service, monkeypatch):
    monkeypatch.setattr("quickthaw.handlers.jobs.worker.TIMEOUT_SECONDS", 0.2)
    has_given_up = threading.Event()
    receiver.answer = lambda: has_given_up.wait(60) and (200, {})
    (attempt,) = fetch(service, deliver(service, receiver.url))["webhook"]["attempts"]
    has_given_up.set()
    assert "did not answer" in attempt["error"]


@pytest.mark.parametrize("allowed", ["", "127.0.0.1", "hooks.test:1", "a.test, HOOKS.test"])
def test_the_guard_checks_the_address_that_a_name_leads_to(receiver, serve, monkeypatch, allowed):
    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *a, **k: resolve("127.0.0.1", *a, **k))
    service = serve(WEBHOOK_ALLOW=allowed)
    webhook = fetch(service, deliver(service, receiver.url.replace("127.0.0.1", "hooks.test")))[
        "webhook"
    ]
    if "HOOKS" in allowed:
        assert webhook["status"] == "delivered"
    else:
        assert (webhook["status"], receiver.deliveries) == ("pending", [])
        assert "QUICKTHAW_WEBHOOK_ALLOW" in webhook["attempts"][0]["error"]


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]"])
def test_a_plainly_private_address_is_refused_at_once(receiver, serve, host):
    url = receiver.url.replace("127.0.0.1", host)
    status, reply, _ = send(serve(WEBHOOK_ALLOW=""), CHAT, ASK | {"webhook": url})
    assert (status, "QUICKTHAW_WEBHOOK_ALLOW" in reply["error"]["message"]) == (400, True)


def test_which_addresses_are_public():
    """By their numbers alone: nothing is connected to."""
    private = "0.0.0.0 10.1.2.3 100.64.0.1 169.254.1.1 172.16.0.1 192.168.0.1 224.0.0.1 :: ::1 "
    private += "fe80::1 fd00::1 fec0::1 ff0e::1 ::ffff:10.0.0.1 64:ff9b::a00:1 2002:a00:1:: ::a00:1"
    assert not [each for each in private.split() if addresses.is_public(ip_address(each))]
    public = ["93.184.216.34", "2606:2800:220:1::1", "64:ff9b::5db8:d822"]
    assert all(addresses.is_public(ip_address(each)) for each in public)


def post_event(service, id="msg_1", letter="i", age=0, data=ASK, tail=""):
    body, moment = json.dumps({"type": "a.b", "data": data}), datetime.now(UTC) - timedelta(0, age)
    headers = {"webhook-id": id, "webhook-timestamp": str(int(moment.timestamp()))}
    headers["webhook-signature"] = f"v1,b2xk {Webhook(secret(letter)).sign(id, moment, body)}"
    return send(service, "/v1/webhooks", (body + tail).encode(), headers, is_local=False)[:2]


def test_a_signed_event_goes_to_the_route_for_its_model(tmp_path, monkeypatch):
    monkeypatch.setenv("QUICKTHAW_INCOMING_SECRET", secret("i"))
    monkeypatch.setattr("quickthaw.handlers.api.service._EVENT_WAIT_SECONDS", 60)
    service = calls.service_of(scoring.classifier(tmp_path / "model", ["a", "b"]))
    job = post_event(service, data={"input": "a"})[1]
    assert service.jobs.store.read(job["id"]).route == "/v1/classify"


def test_a_signed_event_does_not_wait_for_a_long_build(qwen2, monkeypatch):
    monkeypatch.setenv("QUICKTHAW_INCOMING_SECRET", secret("i"))
    monkeypatch.setattr("quickthaw.handlers.api.service._EVENT_WAIT_SECONDS", 0)
    may_build = threading.Event()
    models = ServedModels(read_catalog([str(qwen2)]), lambda _: may_build.wait(60))
    try:
        status, job = post_event(service := Service(models), data={"input": "a"})
        assert (status, models.only.loaded()) == (202, None)
    finally:
        may_build.set()
    assert service.jobs.store.read(job["id"]).route == "/v1/responses"
    models.only.first().wait()


def test_a_signed_event_starts_a_job_once(receiver, serve):
    service = serve(API_KEYS=api_keys(shop="k"), INCOMING_SECRET=f"shop:{secret('i')}")
    status, job = post_event(service, data=ASK | {"webhook": receiver.url})
    assert (status, post_event(serve(), data=ASK | {"webhook": receiver.url})[0]) == (202, 409)
    work(service)
    assert [event["data"]["id"] for event in receiver.accepted()] == [job["id"]]
    assert (
        send(service, f"/v1/jobs/{job['id']}", headers={"authorization": f"Bearer {api_key('k')}"})[
            0
        ]
        == 200
    )


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ({"age": 310}, 401),
        ({"age": -310}, 401),
        ({"letter": "a"}, 401),
        ({"tail": " "}, 401),
        ({"id": ""}, 401),
        ({"data": None}, 400),
        ({"data": {"messages": []}}, 400),
    ],
)
def test_a_bad_event_starts_nothing(receiver, serve, cache, options, status):
    assert post_event(serve(INCOMING_SECRET=secret("i")), **options)[0] == status
    assert not (cache / "store/jobs").exists()


def test_the_outgoing_webhook_secret_cannot_sign_incoming_events(receiver, service):
    assert post_event(service, letter="a")[0] == 403
