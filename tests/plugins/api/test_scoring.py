"""/v1/rerank, /v2/rerank, /v1/classify and /v1/systemone, by every way in."""

import asyncio
import base64
import io
import json
import re
import runpy
import sys

import numpy as np
import pytest

import quickthaw
import support
from quickthaw.handlers import aws_lambda, cli, runpod
from quickthaw.handlers.api import Request
from support import ROOT, api_key, calls, embedding, hosts, jobs, scoring, seeing, serving
from support.scoring import DOCUMENTS, QUERY, QUESTIONS, STATE

RERANK, CLASSIFY, DECIDE = "/v1/rerank", "/v1/classify", "/v1/systemone"
BODIES = {
    RERANK: {"query": QUERY, "documents": DOCUMENTS},
    CLASSIFY: {"input": DOCUMENTS},
    DECIDE: {"state": STATE, "questions": QUESTIONS},
}
LONG = "a " * 600


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {
        RERANK: scoring.classifier(folder / "rerank", ["score"]),
        CLASSIFY: scoring.classifier(folder / "classify", ["sad", "glad", "mad"]),
        DECIDE: scoring.chat_model(folder / "chat"),
    }


@pytest.fixture(scope="module")
def server(folders, tmp_path_factory):
    """Serves tiny models under the names that the example uses."""
    folder = tmp_path_factory.mktemp("server")
    names = {"embed": embedding.save(folder / "embed", "bert"), "rerank": folders[RERANK]}
    names["chat"] = folders[DECIDE]
    (file := folder / "models.json").write_text(json.dumps(names, default=str))
    variables = {"QUICKTHAW_CACHE": str(folder / "cache"), "QUICKTHAW_API_KEYS": api_key("a")}
    with serving.serve(folder, "--models", file, **variables) as server:
        yield server


def from_python(path, folder):
    model = quickthaw.load(folder)
    if path == RERANK:
        return model.rerank(QUERY, DOCUMENTS).tolist()
    return model.classify(DOCUMENTS) if path == CLASSIFY else model.decide(STATE, QUESTIONS)


def from_reply(reply):
    """Returns a reply's results in the form that `from_python` gives."""
    if "results" in reply:
        return [e["relevance_score"] for e in sorted(reply["results"], key=lambda e: e["index"])]
    if "data" in reply:
        return [{e["label"]: e["score"] for e in each["predictions"]} for each in reply["data"]]
    return reply["answers"]


@pytest.mark.parametrize("path", BODIES)
def test_a_reply_is_the_models_and_is_documented_and_counted(path, folders):
    service = calls.service_of(folders[path])
    status, reply, headers = jobs.send(service, path, BODIES[path])
    assert (status, from_reply(reply)) == (200, from_python(path, folders[path]))
    assert headers["Server-Timing"].startswith("cold;desc=miss, load")
    calls.check_documented(jobs.send(service, "/openapi.json")[1], path, BODIES[path], reply)
    tokens = reply["usage"]["input_tokens" if path == DECIDE else "total_tokens"]
    metrics = service.handle(Request("GET", "/metrics", {}, bytes, is_local=True)).body.decode()
    assert re.search(rf'tokens_total{{kind="prompt",model=".+"}} {tokens}\.0', metrics)
    assert jobs.send(service, path, BODIES[path], is_local=False)[0] in (401, 403)


@pytest.mark.parametrize("path", BODIES)
def test_jobs_and_functions_give_the_same(path, folders, monkeypatch):
    folder, body = folders[path], BODIES[path]
    expected, service = from_python(path, folder), calls.service_of(folder)
    id = jobs.submit(service, body, path)
    jobs.work(service)
    assert from_reply(jobs.fetch(service, id)["result"]) == expected

    async def through_runpod():
        return [each async for each in runpod.handler({"input": body})]

    with hosts.in_this_process(folder, monkeypatch):
        assert from_reply(aws_lambda.handler(body)) == expected
        assert list(map(from_reply, asyncio.run(through_runpod()))) == [expected]


def test_a_batch_gives_the_same(folders, tmp_path):
    bodies = {path: body | {"model": str(folders[path])} for path, body in BODIES.items()}
    lines = [{"body": each} for each in bodies.values()]
    (file := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    output = support.cli("batch", file, *(f"--model={each}" for each in folders.values())).stdout
    replies = [json.loads(each)["response"]["body"] for each in output.splitlines()]
    assert list(map(from_reply, replies)) == [from_python(*each) for each in folders.items()]


def test_the_commands_give_the_same(folders, command, monkeypatch, tmp_path, capsys):
    reranked = command("rerank", folders[RERANK], QUERY, *DOCUMENTS)["scores"]
    assert reranked == from_python(RERANK, folders[RERANK])

    piped = "\r\n".join([*DOCUMENTS, ""]).encode("utf-8-sig")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped)))
    labels = from_python(CLASSIFY, folders[CLASSIFY])
    assert command("classify", folders[CLASSIFY])["labels"] == labels

    answers = from_python(DECIDE, folders[DECIDE])
    (file := tmp_path / "questions.json").write_text(json.dumps(QUESTIONS), encoding="utf-16")
    assert command("decide", folders[DECIDE], STATE, "--questions", file)["answers"] == answers
    flags = ["--question", "How upset?", "--level", "calm", "--level", "furious"]
    assert command("decide", folders[DECIDE], STATE, *flags)["answers"]["answer"] == answers["tone"]

    for path, arguments, line in [
        (RERANK, ["rerank", QUERY, *DOCUMENTS], f"{max(reranked):.4f}\t"),
        (CLASSIFY, ["classify", DOCUMENTS[0]], f"{max(labels[0], key=labels[0].get)} 0."),
        (DECIDE, ["decide", STATE, "--question", "Which?", "--choice", "one"], "answer: one 1.0"),
    ]:
        monkeypatch.setenv("QUICKTHAW_MODEL", str(folders[path]))
        assert cli.main(arguments) == 0
        assert capsys.readouterr().out.startswith(line)


@pytest.mark.parametrize("lines", [["cat", "", "dog"], ["", " ", "cat", ""]])
def test_results_line_up_with_piped_lines(lines, folders, command, monkeypatch, tmp_path):
    for field, arguments in {
        "embeddings": ["embed", embedding.save(tmp_path / "embed", "bert")],
        "scores": ["rerank", folders[RERANK], QUERY],
        "labels": ["classify", folders[CLASSIFY]],
    }.items():
        piped = "".join(f"{each}\n" for each in lines).encode()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped)))
        results = command(*arguments)[field]
        assert (len(results), results) == (len(lines), command(*arguments, *lines)[field])


@pytest.mark.parametrize(
    "mark",
    [
        {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"},
        {"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Sigmoid"}},
    ],
)
def test_a_known_cross_encoder_only_reranks(mark, folders, tmp_path):
    model = quickthaw.load(scoring.classifier(tmp_path / "marked", ["score"], **mark))
    assert model.rerank(QUERY, DOCUMENTS).tolist() == from_python(RERANK, folders[RERANK])
    for attempt in (model.classify, model.complete):
        with pytest.raises(quickthaw.InvalidRequest, match="`quickthaw rerank` in a shell, or rer"):
            attempt("a")
    assert list(quickthaw.load(folders[RERANK]).classify("a")) == ["score"]


def test_of_several_models_the_wrong_one_is_named(server):
    import httpx

    headers = {"Authorization": f"Bearer {api_key('a')}"}
    with httpx.Client(base_url=server.url, headers=headers, trust_env=False, timeout=60) as client:
        for name, fields in {"embed": {}, "chat": {"model": "chat"}}.items():
            reply = client.post("/rerank", json=BODIES[RERANK] | fields)
            assert reply.status_code == 400
            assert f"'{name}' cannot answer this, so set model" in reply.json()["error"]["message"]


def test_the_cohere_client_reranks(server, folders):
    import cohere
    import httpx

    scores = from_python(RERANK, folders[RERANK])
    best = [(at, scores[at]) for at in np.argsort(scores)[::-1][:3]]
    asked = {"model": "rerank", "query": QUERY, "top_n": 3}
    with httpx.Client(trust_env=False, timeout=60) as transport:
        settings = {"base_url": server.url.removesuffix("/v1"), "httpx_client": transport}
        first, second = (
            kind(api_key("a"), **settings) for kind in (cohere.Client, cohere.ClientV2)
        )
        reply = second.rerank(documents=DOCUMENTS, **asked)
        assert [(each.index, each.relevance_score) for each in reply.results] == best
        assert reply.meta.tokens.input_tokens > 0

        objects = [{"title": each, "text": "other", "image": "a.png"} for each in DOCUMENTS]
        reply = first.rerank(
            documents=objects, rank_fields=["title"], return_documents=True, **asked
        )
        assert [(each.index, each.relevance_score) for each in reply.results] == best
        assert reply.results[0].document.title == DOCUMENTS[best[0][0]]

        assert second.rerank(documents=[LONG], max_tokens_per_doc=4096, **asked).results
        with pytest.raises(cohere.BadRequestError, match="set max_tokens_per_doc"):
            second.rerank(documents=[LONG], **asked)
        assert first.rerank(documents=[LONG], max_chunks_per_doc=1, **asked).results
        with pytest.raises(cohere.BadRequestError, match="set max_chunks_per_doc to 1"):
            first.rerank(documents=[LONG], **asked)
        with pytest.raises(cohere.UnauthorizedError):
            cohere.ClientV2("wrong", **settings).rerank(documents=DOCUMENTS, **asked)


def test_replies_have_the_fields_that_jinas_and_vllms_clients_read(folders):
    service, body = (
        calls.service_of(folders[RERANK]),
        {"query": QUERY, "documents": [{"text": "a"}, "b"]},
    )
    results = jobs.send(service, RERANK, body | {"top_n": 0})[1]["results"]
    assert {each["index"]: each["document"]["text"] for each in results} == {0: "a", 1: "b"}
    for path, changes in ((RERANK, {"return_documents": False}), ("/v2/rerank", {})):
        assert "document" not in jobs.send(service, path, body | changes)[1]["results"][0]

    scores = from_python(CLASSIFY, folders[CLASSIFY])[0]
    body, label = {"input": [{"text": DOCUMENTS[0]}]}, max(scores, key=scores.get)
    (one,) = jobs.send(calls.service_of(folders[CLASSIFY]), CLASSIFY, body)[1]["data"]
    assert (one["label"], one["prediction"], one["score"]) == (label, label, scores[label])
    assert (one["probs"], one["num_classes"]) == (list(scores.values()), 3)


def test_ollamas_images_are_base64_and_never_a_file(tmp_path):
    folder, image = seeing.save(tmp_path / "model", "qwen2_vl"), seeing.saved(seeing.noise(60, 60))
    service, questions = calls.service_of(folder), {"team": QUESTIONS["team"]}
    body = {"state": "", "questions": questions, "keep_alive": "5m"}
    reply = jobs.send(service, DECIDE, body | {"images": [base64.b64encode(image).decode()]})[1]
    assert reply["answers"] == quickthaw.load(folder).decide("", questions, images=[image])
    (file := tmp_path / "private.png").write_bytes(image)
    assert jobs.send(service, DECIDE, body | {"images": [str(file)]})[0] == 400


def test_bad_requests_are_refused_with_their_cause(folders, monkeypatch):
    services = {path: calls.service_of(folder) for path, folder in folders.items()}
    for path, changes, cause in [
        (RERANK, {"query": None}, "query must be text"),
        (RERANK, {"documents": []}, "1 to 2,048"),
        (RERANK, {"documents": ["a"] * 2049}, "1 to 2,048"),
        (RERANK, {"documents": [{"image": "a.png"}]}, "document 0 must have text"),
        (RERANK, {"documents": [LONG]}, "context_length_exceeded"),
        (RERANK, {"documents": [{"text": "a", "image": "a.png"}]}, "document 0 has image"),
        (RERANK, {"documents": ["a", {"text": "a", "text_pair": "b"}]}, "document 1 has text_pair"),
        (CLASSIFY, {"input": [{"text": "a", "text_pair": "b"}]}, "input 0 has 'text_pair'"),
        (CLASSIFY, {"input": ["a", {"text": "a", "image": "a.png"}]}, "input 1 has 'image'"),
        (CLASSIFY, {"text_pair": "b"}, "use /v1/rerank"),
        (RERANK, {"top_n": -1}, "top_n must be"),
        (RERANK, {"max_chunks_per_doc": 10}, "split long documents"),
        (RERANK, {"stream": True}, "cannot stream"),
        (CLASSIFY, {"input": [1, 2]}, "a list of texts"),
        (CLASSIFY, {"input": LONG}, "context_length_exceeded"),
        (CLASSIFY, {"labels": ["a", "b"]}, "use /v1/systemone"),
        (CLASSIFY, {"use_activation": False}, "not supported"),
        (DECIDE, {"state": None}, "state is empty"),
        (DECIDE, {"state": LONG}, "context_length_exceeded"),
        (DECIDE, {"questions": {"q": {"type": "bool"}}}, "use choice, noul or score"),
        (DECIDE, {"questions": {"q": {"instructions": "Is it?"}}}, "use choice, noul or score"),
        (DECIDE, {"questions": {"q": {"type": "choice", "criteria": "a"}}}, "criteria must map"),
        (DECIDE, {"questions": {"q": QUESTIONS["tone"] | {"name": "a"}}}, "the field 'name'"),
    ]:
        status, reply, _ = jobs.send(services[path], path, body := BODIES[path] | changes)
        assert (status, cause in json.dumps(reply)) == (400, True), reply
        if cause == "context_length_exceeded":
            assert jobs.send(services[path], path, body | {"truncate": True})[0] == 200
        else:
            assert jobs.send(services[path], path, body, jobs.ASYNC)[0] == 400
    many = {"query": "a", "documents": ["a"] * 5}
    monkeypatch.setattr("quickthaw.plugins.api.rerank.MOST_TOKENS", 10)
    assert "over 10 tokens" in str(jobs.send(services[RERANK], RERANK, many)[1])
    status, reply, _ = jobs.send(services[CLASSIFY], RERANK, BODIES[RERANK])
    assert (status, "use /v1/classify" in str(reply)) == (400, True)


def test_the_example_answers_from_the_best_passages(server, folders, tmp_path, monkeypatch, capsys):
    texts = [f"the {'cat ' * count}sat, {letter}" for count in range(5) for letter in "abcde"]
    (folder := tmp_path / "documents/more").mkdir(parents=True)
    (folder / "a.MD").write_bytes("\r\n\r\n".join(texts).encode("utf-8-sig"))
    (folder / "b.png").write_bytes(b"\x89PNG")
    monkeypatch.setenv("OPENAI_API_KEY", api_key("a"))
    monkeypatch.setenv("no_proxy", "*")

    def ask(documents, url):
        monkeypatch.setattr(sys, "argv", ["ask", str(documents), QUERY, "--server", url])
        runpy.run_path(str(ROOT / "examples/ask_documents.py"), run_name="__main__")

    for documents, url, cause in [
        (folder / "absent", server.url, "absent is not a folder"),
        (folder, server.url.removeprefix("http://"), "begin it with http://"),
        (folder, f"{server.url}/other", "other/v1/embeddings answered 404: [^{]"),
    ]:
        with pytest.raises(SystemExit, match=cause):
            ask(documents, url)
    ask(folder.parent, server.url)
    ask(folder.parent, server.url.removesuffix("v1"))

    vectors = quickthaw.load(server.log.parent / "embed").embed([QUERY, *texts])
    near = [texts[at] for at in np.argsort(-vectors[1:] @ vectors[0])[:20]]
    best = [near[at] for at in np.argsort(-quickthaw.load(folders[RERANK]).rerank(QUERY, near))[:3]]
    prompt = "\n\n".join([*best, f"Using only the text above, answer briefly: {QUERY}"])
    answer = quickthaw.load(folders[DECIDE]).chat(
        [{"role": "user", "content": prompt}], max_tokens=100
    )
    sources = "".join(f"more/a.MD: {each}\n" for each in best)
    assert capsys.readouterr().out == f"{answer.text}\n\n{sources}" * 2
