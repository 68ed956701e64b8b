"""OpenAI's audio routes, through its own client, with a task whose segments are scripted."""

import base64
import json
import time
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import httpx
import openai
import pytest
from openai.types import audio
from openai.types.audio import transcription_create_params, translation_create_params

from quickthaw import Task, hookimpl
from quickthaw.handlers import aws_lambda
from quickthaw.handlers.api import Request
from quickthaw.handlers.app.routing import RouteTable
from quickthaw.plugins.api.openai import unsupported
from quickthaw.plugins.api.openai.audio import AudioRequest
from quickthaw.plugins.tasks.transcribe.request import read_request
from quickthaw.plugins.tasks.transcribe.results import (
    Segment,
    Transcription,
    TranscriptionDelta,
    Word,
)
from quickthaw.plugins.telemetry.recorder import Recorder
from support import ROOT, calls, hosts, jobs, speech

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI is retiring translations

PATH = "/v1/audio/transcriptions"
TEXT = "Grüß dich. a <b> &\n\n--> c"
WORDS = [Word(" Grüß", 0, 0.5, 0.9), Word(" dich.", 0.5, 1.5, 0.8)]
WINDOWS = [
    [Segment(0, 0, 0, 1.5, " Grüß dich.", [1, 2], 0, -0.1, 1, 0.01, WORDS)],
    [],
    [Segment(1, 6000, 59.9996, 3661.25, " a <b> &\n\n--> c", [3], 0.2, -0.3, 1, 0.02)],
]


class ScriptedTask(Task):
    requests = None

    @classmethod
    def validate(cls, request):
        read_request(request)

    def run(self, request, context):
        self.requests.append(read_request(request))
        context.prompt_tokens, context.completion_tokens = 4, 3
        whole = Transcription("de", "german", 3661.25)
        for segments in WINDOWS:
            whole.segments += segments
            yield TranscriptionDelta(segments, whole, 3661.25)


class Provider:
    @hookimpl
    def quickthaw_tasks(self):
        return {"transcribe": ScriptedTask}


@pytest.fixture(autouse=True)
def requests(plugin, monkeypatch):
    plugin(Provider())
    monkeypatch.setattr(ScriptedTask, "requests", [])
    return ScriptedTask.requests


@pytest.fixture(scope="module")
def file():
    return "talk.mp3", speech.encode(speech.speech(), "mp3")


@pytest.fixture
def service(qwen2):
    return calls.service_of(qwen2)


@pytest.fixture
def client(service):
    def answer(sent):
        headers = dict(sent.headers)
        reply = service.handle(Request("POST", sent.url.path, headers, sent.read, is_local=True))
        content = reply.stream or reply.body
        return httpx.Response(reply.status, headers=reply.headers, content=content)

    transport = httpx.Client(transport=httpx.MockTransport(answer))
    return openai.OpenAI(base_url="http://127.0.0.1/v1", api_key="a", http_client=transport).audio


def test_the_fields_reach_the_task_and_the_reply_is_openais(client, file, requests):
    options = {"prompt": "007", "temperature": 0.8, "chunking_strategy": "auto"}
    reply = client.transcriptions.create(model="whisper-1", file=file, language="de", **options)
    audio.Transcription.model_validate(reply.to_dict())
    assert (reply.text, reply.usage.seconds) == (TEXT, 3662)
    assert client.translations.create(model="whisper-1", file=file).text == TEXT
    client.transcriptions.create(
        model="a", file=file, languages=["fr"], temperature=0, extra_body={"seed": 5}
    )
    first, second, third = requests
    assert (first.audio, first.prompt, first.temperature) == (file[1], "007", (0.8,))
    assert third.temperature == second.temperature == (0, 0.2, 0.4, 0.6, 0.8, 1)
    assert [(each.language, each.translate, each.seed) for each in (first, second, third)] == [
        ("de", False, None),
        (None, True, None),
        ("fr", False, 5),
    ]


def test_text_and_subtitles_keep_the_text_as_text(client, file):
    def written(kind):
        create = client.transcriptions.with_raw_response.create
        reply = create(model="a", file=file, response_format=kind)
        return reply.headers["content-type"].partition(";")[0], reply.parse()

    assert written("text") == ("text/plain", f"{TEXT}\n")
    assert written("srt") == (
        "text/plain",
        "1\n00:00:00,000 --> 00:00:01,500\nGrüß dich.\n\n"
        "2\n00:01:00,000 --> 01:01:01,250\na <b> & → c\n\n",
    )
    assert written("vtt") == (
        "text/vtt",
        "WEBVTT\n\n00:00:00.000 --> 00:00:01.500\nGrüß dich.\n\n"
        "00:01:00.000 --> 01:01:01.250\na &lt;b&gt; &amp; --&gt; c\n\n",
    )


def test_verbose_json_has_the_granularities_that_were_asked_for(client, service, file, requests):
    def verbose(route, **options):
        reply = route.create(model="a", file=file, response_format="verbose_json", **options)
        return audio.TranscriptionVerbose.model_validate(reply.to_dict())

    plain = verbose(client.transcriptions)
    assert (plain.language, plain.duration, plain.words) == ("german", 3661.25, None)
    assert [each.tokens for each in plain.segments] == [[1, 2], [3]]
    both = verbose(client.transcriptions, timestamp_granularities=["word", "segment"])
    assert [(each.word, each.end) for each in both.words] == [("Grüß", 0.5), ("dich.", 1.5)]
    assert both.segments == plain.segments
    assert verbose(client.transcriptions, timestamp_granularities=["word"]).segments is None
    assert verbose(client.translations).language == "english"
    assert [each.word_timestamps for each in requests] == [False, True, True, False]
    document = jobs.send(service, "/openapi.json")[1]
    calls.check_documented(document, PATH, {"file": "AAAA"}, both.to_dict())


def test_a_streams_deltas_add_up_to_its_text(client, file):
    *deltas, done = client.transcriptions.create(model="a", file=file, stream=True)
    assert [each.delta for each in deltas] == ["Grüß dich.", " a <b> &\n\n--> c"]
    audio.TranscriptionTextDoneEvent.model_validate(done.to_dict())
    assert (done.text, done.usage.total_tokens) == (TEXT, 7)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"include": ["logprobs"]}, '"include" is not supported'),
        ({"keywords": ["a"]}, "put them in prompt"),
        ({"chunking_strategy": {"type": "server_vad"}}, '"chunking_strategy"'),
        ({"known_speaker_names": ["a"]}, '"known_speaker_names"'),
        ({"extra_body": {"beam_size": 5}}, '"beam_size" is not supported'),
        ({"response_format": "diarized_json"}, "response_format must be"),
        ({"response_format": "srt", "stream": True}, "srt cannot be streamed"),
        ({"timestamp_granularities": ["word"]}, "needs response_format=verbose_json"),
        ({"languages": ["de", "fr"]}, "more than one"),
        ({"language": "klingon"}, "klingon"),
        ({"temperature": 3}, "temperature must be a number from 0 to 1"),
        ({"file": b"Dear diary"}, "not audio"),
        ({"file": b"Dear diary", "extra_body": {"background": True}}, "not audio"),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_the_task(
    client, file, requests, options, message
):
    with pytest.raises(openai.BadRequestError, match=message):
        client.transcriptions.create(**{"model": "a", "file": file, **options})
    assert not requests


def test_a_file_that_is_too_long_or_too_large_is_refused(client, file, monkeypatch):
    monkeypatch.setenv("QUICKTHAW_MAX_AUDIO_SECONDS", "2")
    with pytest.raises(openai.BadRequestError, match="limit of 2 s"):
        client.transcriptions.create(model="a", file=file)
    with pytest.raises(openai.APIStatusError, match=r"413.*over 25 MB"):
        client.transcriptions.create(model="a", file=bytes((25 << 20) + 1))


def test_every_field_of_openais_is_used_or_refused_and_is_documented():
    kinds = (
        transcription_create_params.TranscriptionCreateParamsStreaming,
        translation_create_params.TranslationCreateParams,
    )
    known = {*AudioRequest.__annotations__, *unsupported.AUDIO}
    assert {name for each in kinds for name in each.__annotations__} <= known
    page = (ROOT / "docs/requests.md").read_text()
    assert not [name for name in known if f"`{name}`" not in page]


def test_a_jobs_webhook_carries_the_text(qwen2, file, monkeypatch):
    monkeypatch.setenv("QUICKTHAW_WEBHOOK_SECRET", jobs.secret("a"))
    monkeypatch.setenv("QUICKTHAW_WEBHOOK_ALLOW", "127.0.0.1")
    service = calls.service_of(qwen2)
    with jobs.receiver() as receiver:
        form = httpx.Request("POST", "/", data={"webhook": receiver.url}, files={"file": file})
        headers = {"content-type": form.headers["content-type"]}
        assert jobs.send(service, PATH, form.read(), headers)[0] == 202
        jobs.work(service)
        jobs.work(service)
    (event,) = receiver.accepted()
    assert event["data"]["result"]["text"] == TEXT


def test_a_direct_invocation_sends_base64_and_never_a_path(qwen2, file, tmp_path, monkeypatch):
    (path := tmp_path / "talk.mp3").write_bytes(file[1])
    with hosts.in_this_process(qwen2, monkeypatch):
        body = {"file": base64.b64encode(file[1]).decode()}
        assert aws_lambda.handler(body, None)["text"] == TEXT
        assert aws_lambda.handler(body | {"response_format": "vtt"}, None).startswith("WEBVTT")
        assert "must be a file" in json.dumps(aws_lambda.handler({"file": str(path)}, None))


def test_a_bare_body_with_a_file_and_a_prompt_is_a_transcription():
    assert RouteTable().target({"file": "x", "prompt": "names"}).path == PATH


@pytest.mark.parametrize("stream", [False, True])
def test_the_span_of_a_transcription_covers_every_window(service, file, plugin, stream):
    spans, windows = [], []
    service.models.only.first().wait()
    plugin(Recorder(SimpleNamespace(awaiting=lambda span: nullcontext(spans.append(span)))))
    run = ScriptedTask.run

    def noting(*given):
        for delta in run(*given):
            time.sleep(0.02)  # so that the span's start cannot be mistaken
            windows.append(time.time_ns())
            yield delta

    body = json.dumps({"file": base64.b64encode(file[1]).decode(), "stream": stream})
    with patch.object(ScriptedTask, "run", noting):
        list(service.handle(Request("POST", PATH, {}, body.encode, is_local=True)).stream or ())
    (span,) = spans[-1].children
    assert span.name == f"transcribe {service.models.only.name}"
    assert span.start < windows[0] < windows[-1] <= span.end
    assert "gen_ai.usage.input_tokens" not in span.attributes
