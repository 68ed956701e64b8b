"""Objects that land in a real S3 server's bucket, through the Lambda handler."""

import io
import itertools
import json
import re
import subprocess
import sys
import uuid
from urllib.parse import quote_plus

import boto3
import jsonschema
import pytest
from PIL import Image
from standardwebhooks import Webhook

from quickthaw import QuickthawError, registered
from quickthaw.artifact.stores import open_store
from quickthaw.handlers import hosting
from quickthaw.handlers.aws_lambda import handler
from quickthaw.handlers.jobs import outputs, streaming
from quickthaw.plugins.stores.s3 import S3Store
from quickthaw.plugins.triggers.bucket import templates
from quickthaw.plugins.triggers.bucket.places import Places
from support import ROOT, hosts, jobs, models, refusal, seeing, servers
from support import bucket_events as events
from support.jobs import CHAT
from support.servers import BUCKET

ASK = {"messages": [{"role": "user", "content": "{{name}}: {{ text }}"}], "choice": ["yes"]}
LINE = {"custom_id": "a", "url": CHAT, "body": jobs.ASK}


class Bucket:
    """Puts objects under a watched prefix, and reads their results."""

    def __init__(self, client, root):
        self.client, self.root, self._sequence = client, root, itertools.count(9)

    def put(self, name, content):
        """Returns the event. The sequencers differ in length, as S3's may."""
        key = f"{self.root}/in/{name}"
        tag = self.client.put_object(Bucket=BUCKET, Key=key, Body=content)["ETag"].strip('"')
        return events.notification(BUCKET, key, len(content), tag, f"{next(self._sequence) ** 2:X}")

    def results(self):
        prefix = f"{self.root}/out/"
        listed = self.client.list_objects_v2(Bucket=BUCKET, Prefix=prefix).get("Contents", ())
        found = {
            each["Key"]: self.client.get_object(Bucket=BUCKET, Key=each["Key"]) for each in listed
        }
        return {key.removeprefix(prefix): json.load(got["Body"]) for key, got in found.items()}


@pytest.fixture
def bucket(qwen2, s3_endpoint, s3_store, receiver, monkeypatch):
    root = uuid.uuid4().hex
    variables = {
        "BUCKET_INPUT": f"s3://{BUCKET}/{root}/in",
        "BUCKET_OUTPUT": f"s3://{BUCKET}/{root}/out/",
        "BUCKET_TEMPLATES": json.dumps({"url": CHAT, "body": ASK}),
        "BUCKET_WEBHOOK": receiver.url,
        "JOB_STORE": s3_store,
        "QUEUE": "store",
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"QUICKTHAW_{name}", value)
    monkeypatch.setattr("quickthaw.handlers.jobs.store_queue._WAIT_SECONDS", 0)
    session = boto3.Session()  # a new one takes 0.1 s to read S3's description
    monkeypatch.setattr(boto3, "Session", lambda: session)
    with hosts.in_this_process(qwen2, monkeypatch):
        yield Bucket(servers.s3_client(s3_endpoint), root)


def work():
    service = hosting.service()
    for _ in range(3):
        jobs.work(service)
    assert not service.jobs.store.has_open_jobs(service.jobs.queue_id)


def prompt_of(reply):
    store, (id,) = hosting.jobs().store, reply["jobs"]
    return json.loads(store.body(store.read(id)))["messages"][0]["content"]


def test_an_object_gets_one_result_and_one_webhook_however_its_event_comes(bucket, receiver):
    name, text = "é dir /a+b %41 {{text}}.txt", '"}], {{key}} \\1 {{base64}}'
    event = bucket.put(name, text.encode())
    assert prompt_of(first := handler(event)) == f"a+b %41 {{{{text}}}}.txt: {text}"
    assert handler(events.from_sns(event)) == first
    wrapped = events.from_sns(event)["Records"][0]["Sns"]
    assert handler(events.in_sqs(event, wrapped)) == {"batchItemFailures": []}
    receiver.answer = lambda: (200 if bucket.results() else 410, {})  # the result comes first
    work()
    assert handler(event) == first
    work()
    (delivery,), result = receiver.deliveries, bucket.results().pop(f"{name}.json")
    assert Webhook(jobs.secret("a")).verify(delivery.body, delivery.headers)["data"] == result
    assert (delivery.status, result["result"]["choices"][0]["message"]["content"]) == (200, "yes")
    assert result["metadata"] == {
        "object": f"s3://{BUCKET}/{bucket.root}/in/{name}",
        "version": event["Records"][0]["s3"]["object"]["eTag"],
        "output": f"s3://{BUCKET}/{bucket.root}/out/{name}.json",
    }


def test_eventbridges_keys_are_read_encoded_or_not(bucket):
    names = {"a+b": b"plus", "a b": b"a space", "100%25": b"percent"}
    for name, content in names.items():
        bucket.put(name, content)
    for (name, content), encode in itertools.product(names.items(), (str, quote_plus)):
        event = events.event_bridge(BUCKET, encode(f"{bucket.root}/in/{name}"), len(content))
        assert prompt_of(handler(event)) == f"{name}: {content.decode()}"


def test_motos_notifications_are_understood(bucket, sqs):
    moto = {
        name: boto3.client(name, endpoint_url=sqs.meta.endpoint_url)
        for name in ("s3", "sns", "events")
    }
    queue = jobs.new_queue(sqs)
    arn = sqs.get_queue_attributes(QueueUrl=queue, AttributeNames=["All"])["Attributes"]["QueueArn"]
    topic = moto["sns"].create_topic(Name=bucket.root)["TopicArn"]
    moto["sns"].subscribe(TopicArn=topic, Protocol="sqs", Endpoint=arn)
    moto["events"].put_rule(Name=bucket.root, EventPattern='{"source": ["aws.s3"]}')
    moto["events"].put_targets(Rule=bucket.root, Targets=[{"Id": "queue", "Arn": arn}])
    moto["s3"].create_bucket(Bucket=BUCKET)
    kinds = {"Events": ["s3:ObjectCreated:*", "s3:ObjectRemoved:*"]}
    ways = {
        "QueueConfigurations": [{"QueueArn": arn, **kinds}],
        "TopicConfigurations": [{"TopicArn": topic, **kinds}],
        "EventBridgeConfiguration": {},
    }
    for way, value in ways.items():
        configure = moto["s3"].put_bucket_notification_configuration
        configure(Bucket=BUCKET, NotificationConfiguration={way: value})
        bucket.put(name := f"{way} a+é", b"Hi")
        moto["s3"].put_object(Bucket=BUCKET, Key=f"{bucket.root}/in/{name}", Body=b"Hi")
        moto["s3"].delete_object(Bucket=BUCKET, Key=f"{bucket.root}/in/{name}")
    found = sqs.receive_message(QueueUrl=queue, MaxNumberOfMessages=10)["Messages"]
    assert any("s3:TestEvent" in each["Body"] for each in found)
    assert handler(events.in_sqs(*(each["Body"] for each in found))) == {"batchItemFailures": []}
    work()
    statuses = {name: result["status"] for name, result in bucket.results().items()}
    assert statuses == {f"{way} a+é.json": "completed" for way in ways}


def test_the_latest_upload_wins_in_any_order_of_events(bucket, receiver):
    sent = [bucket.put("a", b"same") for _ in range(8)]  # up to the sequencer 100, after E1
    (older,), (newest,) = (handler(sent[n])["jobs"] for n in (5, 7))
    assert handler(sent[6]) == handler(sent[5]) == {"jobs": []}
    work()
    assert bucket.results()["a.json"]["id"] == newest
    statuses = {each["data"]["id"]: each["type"] for each in receiver.accepted()}
    assert statuses == {older: "job.cancelled", newest: "job.completed"}
    (again,) = handler(bucket.put("a", b"same"))["jobs"]
    work()
    assert bucket.results()["a.json"]["id"] == again != newest


@pytest.mark.parametrize(
    ("name", "content"), [("a", b"new"), ("a", b""), ("a.jsonl", json.dumps(LINE).encode())]
)
def test_a_result_names_the_version_that_was_read(bucket, receiver, name, content):
    stale, latest = bucket.put(name, b"old"), bucket.put(name, content)
    handler(stale)
    work()
    (event,) = receiver.accepted()
    assert event["data"]["metadata"]["version"] == latest["Records"][0]["s3"]["object"]["eTag"]


def test_a_batch_file_that_is_replaced_while_it_is_read_gives_no_answers(bucket, monkeypatch):
    ranges, newer = streaming.ranges, []

    def replacing(*arguments):
        newer.append(bucket.put("a.jsonl", json.dumps(LINE | {"custom_id": "b"}).encode()))
        return ranges(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(streaming, "ranges", replacing)
        handler(bucket.put("a.jsonl", json.dumps(LINE).encode()))
    work()
    assert bucket.results()["a.jsonl"]["error"]["code"] == "object_replaced"
    handler(*newer)
    work()
    assert bucket.results()["a.jsonl"]["custom_id"] == "b"


def test_the_guides_direct_call_gives_a_result(bucket):
    bucket.put("sky.png", b"Hi")
    code = re.search(r"(?s)```python\n(.*?)```", (ROOT / "docs/bucket-events.md").read_text())[1]
    exec(code.replace('"in/', f'"{bucket.root}/in/').replace('"bucket"}', f'"{BUCKET}"}}'))
    work()
    assert bucket.results()["sky.png.json"]["status"] == "completed"


def before_output(monkeypatch, stall):
    """Calls `stall` once, as a worker is about to send its first output."""
    due = [stall]

    def stalling(write):
        def call(store, key, *rest):
            if "/out/" in key and due:
                due.pop()()
            return write(store, key, *rest)

        return call

    for name in ("write", "write_if"):
        monkeypatch.setattr(S3Store, name, stalling(getattr(S3Store, name)))
    return due


@pytest.mark.parametrize("has_tag", [True, False], ids=["built in", "plugin"])
def test_a_worker_that_stalls_before_its_write_cannot_replace_a_newer_result(
    bucket, monkeypatch, has_tag
):
    if not has_tag:
        monkeypatch.delattr(S3Store, "tag")
    handler(bucket.put("a", b"old"))
    due = before_output(monkeypatch, lambda: handler(bucket.put("a", b"")))
    work()
    assert not due
    assert bucket.results()["a.json"]["error"]["code"] == "empty_object"


def test_nor_can_it_replace_a_large_output(bucket, monkeypatch):
    large = {"Bucket": BUCKET, "Key": f"{bucket.root}/out/a.jsonl", "Body": bytes(33 << 20)}
    bucket.client.put_object(**large)
    handler(bucket.put("a.jsonl", json.dumps(LINE).encode()))
    due = before_output(monkeypatch, lambda: handler(bucket.put("a.jsonl", b"")))
    work()
    assert not due
    assert bucket.results()["a.jsonl"]["error"]["code"] == "invalid_file"


def test_nor_a_newer_output_of_the_same_lines_as_the_one_before(bucket, monkeypatch):
    def restore():
        handler(bucket.put("a.jsonl", b"bad"))
        jobs.work(hosting.service())

    restore()
    handler(bucket.put("a.jsonl", json.dumps(LINE).encode()))
    due = before_output(monkeypatch, restore)
    work()
    assert not due
    assert bucket.results()["a.jsonl"]["error"]["code"] == "invalid_request"


def test_a_result_waits_for_a_bucket_that_refuses_it(bucket, receiver, monkeypatch, skip):
    def refuse(*_):
        raise QuickthawError("access is denied")

    handler(bucket.put("a", b"Hi"))
    with monkeypatch.context() as patch:
        patch.setattr(outputs, "write", refuse)
        jobs.work(hosting.service())
    assert not receiver.deliveries
    skip(30)
    work()
    assert [each["data"] for each in receiver.accepted()] == [bucket.results()["a.json"]]


def test_other_events_are_harmless_and_a_stray_message_stays_in_its_queue(bucket, monkeypatch):
    root = bucket.root
    ignored = [
        {"Service": "Amazon S3", "Event": "s3:TestEvent", "Bucket": BUCKET},
        events.notification(BUCKET, f"{root}/in/a", 1, name="Removed:Delete"),
        events.notification(BUCKET, f"{root}/in/a", 1, name="Tagging:Put"),
        events.event_bridge(BUCKET, f"{root}/in/a", 1, "Object Deleted"),
        events.notification("other", f"{root}/in/a", 1),
        *(
            events.notification(BUCKET, f"{root}/{key}", 0)
            for key in ("in/", "in/b/", "in/b_$folder$", "inbox/a", "out/a.json")
        ),
    ]
    assert [handler(each) for each in ignored] == [{"jobs": []}] * len(ignored)
    strays = "{broken", {"Records": [{"s3": {}}]}, {"hello": 1}, "no job's id"
    failures = handler(events.in_sqs(*strays, *ignored))["batchItemFailures"]
    assert [each["itemIdentifier"] for each in failures] == list("0123")
    # As with `--store`, which no variable shows.
    monkeypatch.setenv("QUICKTHAW_BUCKET_INPUT", store := hosting.jobs().store.backend.url)
    monkeypatch.delenv("QUICKTHAW_JOB_STORE")
    own = events.notification(BUCKET, f"{store.split('/', 3)[3]}/jobs/probe", 1)
    assert handler(own) == {"jobs": []}
    assert not bucket.results()


def test_a_bad_object_gets_its_error_with_no_worker_and_no_model(bucket, receiver, monkeypatch):
    listed = [
        {"match": ["*.TXT"], "url": CHAT, "body": ASK},
        {"match": "*.wav", "url": "/v1/audio/transcriptions", "body": {"file": "{{base64}}"}},
    ]
    monkeypatch.setenv("QUICKTHAW_BUCKET_TEMPLATES", json.dumps(listed))
    monkeypatch.setenv("QUICKTHAW_BUCKET_MAX_MB", "1")
    cases = {
        "empty.txt": (b"", "empty_object"),
        "blank.txt": (b"\xef\xbb\xbf\r\n", "empty_object"),
        "latin.txt": ("café".encode("cp1252"), "not_text"),
        "large.txt": (b"a" * (2**20 + 1), "object_too_large"),
        "grown.txt": (b"a", "object_too_large"),
        "gone.txt": (b"a", "object_gone"),
        "gone.jsonl": (b"a", "object_gone"),
        "empty.jsonl": (b"", "invalid_file"),
        "noise.wav": (b"no sound", "invalid_request"),
        "other.doc": (b"a", "no_template"),
    }
    sent = [bucket.put(name, content) for name, (content, _) in cases.items()]
    bucket.put("grown.txt", cases["large.txt"][0])
    for name in ("gone.txt", "gone.jsonl"):
        bucket.client.delete_object(Bucket=BUCKET, Key=f"{bucket.root}/in/{name}")
    with monkeypatch.context() as patch:
        patch.delenv("QUICKTHAW_MODEL")
        assert handler(events.in_sqs(*sent, *sent)) == {"batchItemFailures": []}
    codes = {n.removesuffix(".json"): r["error"]["code"] for n, r in bucket.results().items()}
    assert codes == {name: code for name, (_, code) in cases.items()}
    work()
    assert [each["data"]["status"] for each in receiver.accepted()] == ["failed"] * len(cases)


def test_what_the_model_refuses_is_the_result(bucket):
    handler(bucket.put("a", b"word " * 20_000))
    work()
    assert bucket.results()["a.json"]["error"]["code"] == "context_length_exceeded"


def test_text_is_the_same_however_it_was_saved(bucket):
    text = "Grüße\n世界\n"
    for encoding, newline in (("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-be", "\r")):
        event = bucket.put("a", text.replace("\n", newline).encode(encoding))
        assert prompt_of(handler(event)) == f"a: {text}"


@pytest.mark.parametrize("name", ["../in/a", "b//a", "x/" * 510, "é" * 127])
def test_a_name_that_could_leave_the_output_or_not_fit_is_hashed(bucket, name):
    output = Places().output_of(f"{bucket.root}/in/{name}", is_batch=False)
    assert len(output.removeprefix(f"s3://{BUCKET}/{bucket.root}/out/")) == 64 + len(".json")


def test_a_batch_file_is_a_batch_and_a_newer_one_replaces_it(bucket, receiver):
    handler(bucket.put("a.jsonl", json.dumps(LINE).encode()))
    event = bucket.put("a.jsonl", json.dumps(LINE | {"custom_id": "b"}).encode())
    assert handler(event) == handler(event)
    work()
    line = bucket.results()["a.jsonl"]
    assert (line["custom_id"], line["response"]["status_code"]) == ("b", 200)
    sent = {each["type"]: each["data"] for each in receiver.accepted()}
    assert (len(receiver.deliveries), sent.keys()) == (2, {"batch.cancelled", "batch.completed"})
    assert sent["batch.completed"]["metadata"]["object"].endswith("/in/a.jsonl")


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("BUCKET_OUTPUT", "s3://b/in/out", "BUCKET_INPUT and QUICKTHAW_BUCKET_OUTPUT overlap"),
        ("BUCKET_OUTPUT", "S3://b", "BUCKET_INPUT and QUICKTHAW_BUCKET_OUTPUT overlap"),
        ("STORE", "s3://b/in/models", "BUCKET_INPUT and QUICKTHAW_STORE overlap"),
        ("JOB_STORE", "s3://b//out", "BUCKET_OUTPUT and QUICKTHAW_JOB_STORE overlap"),
        ("BUCKET_OUTPUT", "", "set it to a folder in a bucket"),
        ("BUCKET_INPUT", "s3://b/in/*.png", "set it to a folder in a bucket"),
        ("BUCKET_TEMPLATES", "absent.json", "cannot read the templates in absent.json"),
        ("BUCKET_TEMPLATES", "{url: 1}", "is not valid JSON"),
        ("BUCKET_TEMPLATES", {"mtach": "*"}, "unknown field `mtach`"),
        ("BUCKET_TEMPLATES", {"url": "/v1/chat"}, "/v1/chat runs no model"),
        ("BUCKET_TEMPLATES", {"body": {"prompt": "{{txt}}"}}, "{{txt}} is unknown"),
        ("BUCKET_TEMPLATES", {"body": {"prompt": "{{key}}"}}, "lacks the object"),
        ("BUCKET_TEMPLATES", {"body": {"prompt": "{{text}}"}}, "field `messages`"),
        ("BUCKET_TEMPLATES", {"body": ASK | {"webhook": "https://{{key}}"}}, "no placeholder"),
        ("BUCKET_TEMPLATES", {"body": ASK | {"stream": True}}, "cannot stream"),
        ("BUCKET_TEMPLATES", {"body": ASK | {"temperature": -1}}, "template 1 .*temperature"),
    ],
)
def test_wrong_settings_are_named(monkeypatch, name, value, cause):
    monkeypatch.setenv("QUICKTHAW_BUCKET_INPUT", "s3://b/in")
    monkeypatch.setenv("QUICKTHAW_BUCKET_OUTPUT", "s3://b/out")
    text = value if isinstance(value, str) else json.dumps({"url": CHAT, "body": ASK} | value)
    monkeypatch.setenv(f"QUICKTHAW_{name}", text)
    with pytest.raises(QuickthawError, match=cause):
        registered("triggers")["bucket"].check()


def test_a_template_may_be_for_any_route():
    guide = re.findall(r"(?s)```json\n(.*?)```", (ROOT / "docs/bucket-events.md").read_text())
    bodies = {
        "responses": {"input": "{{text}}"},
        "messages": {"model": "any", "max_tokens": 9, "messages": ASK["messages"]},
        "embeddings": {"input": "{{text}}", "dimensions": None},
        "rerank": {"query": "Why?", "documents": ["{{text}}"]},
        "classify": {"input": "{{text}}"},
    }
    listed = [{"url": f"/v1/{path}", "body": body} for path, body in bodies.items()]
    listed += [json.loads(guide[0]), *json.loads(guide[1])]
    assert [each.url for each in templates.read(json.dumps(listed))] == [t["url"] for t in listed]


def test_package_and_serve_refuse_a_bad_template_at_once(qwen2, tmp_path, monkeypatch):
    (file := tmp_path / "t.json").write_text(json.dumps({"url": CHAT, "body": {}}), "utf-16")
    assert "lacks the object" in refusal(
        "package", qwen2, "--out", tmp_path / "f.zip", "--on-upload", file
    )
    variables = {"BUCKET_INPUT": "gs://a", "BUCKET_OUTPUT": "gs://b", "EVENT_CALLER": "me"}
    for name, value in (variables | {"BUCKET_TEMPLATES": str(file)}).items():
        monkeypatch.setenv(f"QUICKTHAW_{name}", value)
    assert "lacks the object" in refusal("serve", qwen2, "--port", "0")


def test_other_events_import_only_what_matches_an_event(monkeypatch):
    script = (
        "import sys; from quickthaw.handlers.app.routing import trigger_of; trigger_of({'a': 1}); "
        "print(*(name for name in sys.modules if 'bucket' in name))"
    )
    for url, imported in (("", ""), ("s3://b/in", "quickthaw.plugins.triggers.bucket")):
        monkeypatch.setenv("QUICKTHAW_BUCKET_INPUT", url)
        assert (
            subprocess.check_output([sys.executable, "-Pc", script], text=True).strip() == imported
        )


def test_eventarc_posts_to_the_server_which_runs_the_job_in_that_request(serve, gcs, monkeypatch):
    monkeypatch.setattr("quickthaw.handlers.jobs.store_queue._WAIT_SECONDS", 0.05)
    store, keys = open_store(f"gs://{BUCKET}"), {"events": "e" * 16, "other": "o" * 16}
    service = serve(
        BUCKET_INPUT=f"gs://{BUCKET}/in",
        BUCKET_OUTPUT=f"gs://{BUCKET}/out",
        BUCKET_TEMPLATES=json.dumps({"url": CHAT, "body": ASK}),
        QUEUE="store",
        API_KEYS=",".join(map(":".join, keys.items())),
        EVENT_CALLER="events",
        WORK_CALLER="events",
    )

    def post(headers, body, caller="events"):
        return jobs.send(service, "/v1/events", body, headers | {"x-api-key": keys[caller]})[:2]

    store.write("in/a+b %41", b"Hi")
    headers, data = event = events.cloud_event(BUCKET, "in/a+b %41", 2)
    assert post(*event, "other")[0] == 403
    status, reply = post(*event)
    result = json.loads(store.read("out/a+b %41.json"))
    assert (status, reply, result["status"]) == (200, {"jobs": [result["id"]]}, "completed")
    assert result["metadata"]["version"] == store.read_tagged("in/a+b %41")[1]
    structured = {name.removeprefix("ce-"): text for name, text in headers.items()}
    assert post({}, structured | {"data": data}) == (200, reply)
    earlier = events.cloud_event(BUCKET, "in/a+b %41", 2, 9, "2020-04-23T07:38:57Z")
    deleted = events.cloud_event(BUCKET, "in/a+b %41", 2, 2, kind="deleted")
    waiting = jobs.submit(service, **{"x-api-key": keys["other"]})
    assert post(*earlier) == post(*deleted) == (200, {"jobs": []})
    assert not service.jobs.store.read(waiting).ended
    disguised = events.in_sqs("job") | {"specversion": "1.0", "type": "other"}
    assert [post({}, disguised)[0], post({}, {})[0], post(headers, {"name": 1})[0]] == [400] * 3


@pytest.mark.hub
@pytest.mark.slow
def test_a_picture_comes_out_as_json_that_fits_a_schema(bucket, monkeypatch):
    guide = (ROOT / "docs/bucket-events.md").read_text()
    template = json.loads(re.search(r"(?s)```json\n(.*?)```", guide)[1]) | {"match": "*"}
    schema = template["body"]["response_format"]["json_schema"]["schema"]
    monkeypatch.setenv("QUICKTHAW_BUCKET_TEMPLATES", json.dumps(template))
    monkeypatch.setenv("QUICKTHAW_MODEL", str(models.download(seeing.SMOL)))
    monkeypatch.setenv("QUICKTHAW_QUANT", "q8_0")
    for name, kind in (("red", "png"), ("blue", "pdf")):
        Image.new("RGB", (256, 256), name).save(file := io.BytesIO(), kind)
        handler(bucket.put(f"{name}.{kind}", file.getvalue()))
    work()
    results = bucket.results()
    assert len(results) == 2
    for name, job in results.items():
        answer = json.loads(job["result"]["choices"][0]["message"]["content"])
        jsonschema.validate(answer, schema)
        assert name.startswith(answer["colour"])
