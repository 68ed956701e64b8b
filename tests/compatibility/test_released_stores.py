"""What a release has stored opens whole. `write_fixture.py` made each folder here."""

import json
import shutil
from pathlib import Path

import pytest

import quickthaw
from support import HELLO, cli, servers, serving

HERE = Path(__file__).parent


@pytest.fixture(params=[each.parent.name for each in HERE.glob("*/facts.json")])
def facts(request, tmp_path, monkeypatch):
    folder = shutil.copytree(HERE / request.param, tmp_path / "release")
    monkeypatch.setenv("QUICKTHAW_PLUGIN_FILES", str(shutil.copy(HERE / "source.py", folder)))
    monkeypatch.setenv("QUICKTHAW_STORE", str(folder / "store"))
    monkeypatch.setenv("QUICKTHAW_QUEUE", str(folder / "queue.sqlite"))
    return json.loads((folder / "facts.json").read_text())


def test_refs_and_pins_lead_to_the_same_artifacts(facts):
    for each in facts["artifacts"].values():
        asked = ("run", "fixture:model", "Hi", "--choice", "yes", "--json", *each["flags"])
        answer = json.loads(cli(*asked, QUICKTHAW_BUILD="off").stdout)
        assert (answer["artifact"], answer["text"]) == (each["key"], "yes")
    pinned = facts["artifacts"]["q4_0"]
    model = quickthaw.load("any", pin=pinned["digest"])
    assert (model.artifact, model.chat(HELLO, choice=["no"]).text) == (pinned["key"], "no")


def test_a_new_build_has_the_same_key_and_the_same_manifest(facts, tmp_path):
    for each in facts["artifacts"].values():
        flags = ("--store", tmp_path / "new", "--json", *each["flags"])
        built = json.loads(cli("build", "fixture:model", *flags).stdout)
        assert (built["artifact"], built["digest"]) == (each["key"], each["digest"])


def test_finished_jobs_are_shown_and_queued_ones_are_answered(facts, tmp_path):
    def completed(path):
        servers.wait_until(lambda: json.loads(server.get(path)[1])["status"] in ends)
        return json.loads(server.get(path)[1])

    jobs, ends = facts["jobs"], ("completed", "incomplete")
    with serving.serve(tmp_path, "fixture:model", QUICKTHAW_BUILD="off") as server:
        for name in ("completed", "queued"):
            (choice,) = completed(f"/v1/jobs/{jobs[name]}")["result"]["choices"]
            assert choice["message"]["content"] == "yes"
        response = completed(f"/v1/responses/{jobs['response']}")
    assert (response["id"], response["object"]) == (jobs["response"], "response")
    assert {row["id"] for row in json.loads(cli("jobs", "--json").stdout)} == {*jobs.values()}
