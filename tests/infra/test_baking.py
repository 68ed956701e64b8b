"""Tests `package --bake` without compiling or installing, which test_deploying.py does once."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from urllib.request import Request, urlopen

import pytest
from cfnlint.decode import cfn_yaml

import quickthaw
from quickthaw import QuickthawError
from quickthaw.handlers.app.models.settings import read_catalog
from quickthaw.handlers.sdk import tiny
from quickthaw.infra import package, routes, template, wheel
from quickthaw.infra.target import Target
from support import COMMAND, HELLO, drafts, families, lambda_events, lambda_runtime, mtp, servers

ASK = {"messages": HELLO, "max_tokens": 4, "temperature": 0}


@pytest.fixture(autouse=True)
def no_compiling(monkeypatch, tmp_path):
    def build(folder, machine):
        folder.mkdir(parents=True, exist_ok=True)
        (path := folder / f"quickthaw-{machine}.whl").touch()
        return path

    monkeypatch.setattr(wheel, "build", build)
    monkeypatch.setattr(wheel, "check_tools", lambda: None)
    monkeypatch.setattr(package, "_install", lambda _, task, *rest: task.mkdir())
    monkeypatch.setattr(Target, "interpreter", lambda _: "true")
    monkeypatch.chdir(tmp_path)


def as_deployed(checkpoint, cache, variables):
    """Returns the usual answer, and variables for a host that has only the package."""
    expected = quickthaw.load(checkpoint, quant="q4_0").chat(HELLO, max_tokens=4, temperature=0)
    shutil.rmtree(checkpoint)
    shutil.rmtree(cache)
    unwritable = {"QUICKTHAW_CACHE": f"{os.devnull}/cache", "HF_HUB_OFFLINE": "1"}
    return expected.text, variables | unwritable


def test_a_baked_zip_answers_while_its_bucket_is_unreachable(checkpoint, command, tmp_path, cache):
    options = ["--quant", "Q4_0", "--tokenizer", checkpoint]  # a build option is part of the name
    facts = command("package", checkpoint, *options, "--bake", "--out", "f.zip")
    with zipfile.ZipFile(facts["zip"]) as archive:
        archive.extractall(tmp_path / "task")
        assert facts["bytes"] == sum(each.file_size for each in archive.infolist())
    assert facts["cold_start"]["routes"][0]["where"] == "into the zip"
    stack, asked = template.Stack(tmp_path / "f.yaml"), []

    class Bucket(servers.QuietHandler):
        def do_GET(self):
            asked.append(self.path)
            self.reply(503)

    with servers.serving(Bucket) as url:
        made = {"Bucket": "b", "Jobs": f"{url}/1/jobs", "Webhooks": f"{url}/1/webhooks"}
        own = stack.functions()["Api"]["Variables"] | {"QUICKTHAW_API_KEYS": lambda_events.KEY}
        variables = {k: stack.resolved(v, made | {"WebhookSecret": "s"}) for k, v in own.items()}
        variables |= {"AWS_ENDPOINT_URL": url, "QUICKTHAW_CPU": "portable"}
        text, variables = as_deployed(checkpoint, cache, variables)
        task = tmp_path / "task"
        with lambda_runtime.function(task, "on-demand", lambda_runtime.OURS, **variables) as api:
            api.next_call()
            reply = api.invoke(ASK)
    assert (reply["choices"][0]["message"]["content"], asked) == (text, [])


def test_a_build_context_serves_as_its_dockerfile_says(checkpoint, command, tmp_path, cache):
    model = checkpoint.rename(tmp_path / 'a "$model"')
    command("package", model, "--quant", "q4_0", "--bake", "--out", "image", "--with", "pypdfium2")
    subprocess.run(["hadolint", "image/Dockerfile"], check=True)
    variables, root = {}, tmp_path / "root"
    for word, text in re.findall(
        r"(?m)^([A-Z]+) (.*)", (tmp_path / "image/Dockerfile").read_text()
    ):
        text = re.sub(r'(?<=[ "])/app', str(root), text)
        if word == "COPY":
            shutil.copytree(
                tmp_path / "image" / text.split()[0], text.split()[1], dirs_exist_ok=True
            )
        elif word == "ENV":  # the shell reads quotes and escapes as a Dockerfile's parser does
            printed = subprocess.check_output(["sh", "-c", f"printf '%s\\n' {text}"], text=True)
            variables |= (line.split("=", 1) for line in printed.splitlines())
        elif word == "CMD":
            last_command = json.loads(text)
    listed = (root / "requirements.txt").read_text().splitlines()
    assert listed == ["./wheels/quickthaw-x86_64.whl[gcs,otel]", "pypdfium2"]
    assert (root / listed[0].partition("[")[0]).is_file()

    (port,) = servers.free_ports(1)
    variables |= {"PORT": str(port), "K_SERVICE": "llm", "QUICKTHAW_API_KEYS": lambda_events.KEY}
    text, variables = as_deployed(model, cache, variables)
    serve = [*COMMAND, *(word.replace("0.0.0.0", "127.0.0.1") for word in last_command[1:])]
    with servers.running(serve, tmp_path / "log", env=os.environ | variables, cwd=root):
        servers.wait_for_port(port)
        url, key = f"http://127.0.0.1:{port}/v1/chat/completions", f"Bearer {lambda_events.KEY}"
        with urlopen(Request(url, json.dumps(ASK).encode(), {"Authorization": key})) as reply:
            assert json.load(reply)["choices"][0]["message"]["content"] == text


def deployed_entry(facts, function, monkeypatch):
    """Sets those of a function's variables that name no resource, and returns its first model."""
    functions = template.Stack(Path(facts["template"])).functions()
    for name, value in functions[function]["Variables"].items():
        if isinstance(value, str):
            monkeypatch.setenv(name, value)
    return read_catalog().entries()[0]


@pytest.mark.parametrize("function", ["Api", "Worker"])
@pytest.mark.parametrize("flags", [[], ["--lora", "sql=./adapter"]])
def test_a_draft_reaches_the_functions_that_run_the_model(
    qwen2, command, tmp_path, monkeypatch, function, flags
):
    tiny.checkpoint(tmp_path / "small")
    facts = command("package", qwen2, "--draft", "small", *flags, "--out", tmp_path / "f.zip")
    with zipfile.ZipFile(facts["zip"]) as archive:
        archive.extractall(tmp_path / "task")
    monkeypatch.chdir(tmp_path / "task")
    assert deployed_entry(facts, function, monkeypatch).config.draft == str(tmp_path / "small")


@pytest.mark.parametrize("draft", ["mtp", "small"])
def test_a_draft_is_baked_with_its_model(command, tmp_path, cache, monkeypatch, caplog, draft):
    model = mtp.add_head(families.save(tmp_path / "model", "qwen3_5"))
    small = shutil.copytree(model, tmp_path / "small")
    facts = command("package", model, "--draft", draft, "--bake", "--out", "image")
    assert "ENV QUICKTHAW_DRAFT=" in (tmp_path / "image/Dockerfile").read_text()
    for folder in (model, small, cache):
        shutil.rmtree(folder)
    entry = deployed_entry(facts, "Api", monkeypatch)
    monkeypatch.setenv("QUICKTHAW_BAKED", str(tmp_path / "image/quickthaw-baked"))
    loaded = quickthaw.load(entry.source, backend="cpu", build=False)
    loaded.wait_for_draft()
    assert drafts.draft_model(loaded).runner
    assert "has only" not in caplog.text


def test_sam_expands_the_template_of_an_image(qwen2, command):
    from samtranslator.translator.transform import transform

    document = cfn_yaml.load(command("package", qwen2, "--bake", "--out", "image")["template"])
    resources = transform(document, {}, None)["Resources"].values()
    functions = [r["Properties"] for r in resources if r["Type"] == "AWS::Lambda::Function"]
    assert [each["Code"] for each in functions] == [{"ImageUri": {"Ref": "ImageUri"}}] * 5
    variables = [each["Environment"]["Variables"] for each in functions]
    assert {each["QUICKTHAW_BAKED"] for each in variables} == {"/app/quickthaw-baked"}
    assert not [each for each in variables if "AWS_LAMBDA_EXEC_WRAPPER" in each]


def test_baking_again_replaces_the_weights_and_loses_no_edit(qwen2, command, tmp_path):
    command("package", qwen2, "--bake", "--out", "image")
    (tmp_path / "image/Dockerfile").write_text("mine")
    command("package", qwen2, "--quant", "q4_0", "--bake", "--out", "image")
    assert len(list(tmp_path.glob("image/quickthaw-baked/artifacts/*"))) == 1
    assert (tmp_path / "image/Dockerfile.1.old").read_text() == "mine"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cache", "image"]


@pytest.mark.parametrize(("room", "is_early"), [(100_000, True), (None, False)])
def test_weights_that_do_not_fit_the_zip_are_refused(
    qwen2, command, tmp_path, monkeypatch, room, is_early
):
    monkeypatch.setattr(package, "LARGEST_ZIP", 100_000)
    if room:
        monkeypatch.setattr(routes, "CODE_BYTES", routes.LARGEST_ZIP - room)
    with pytest.raises(QuickthawError, match="give a folder as --out"):
        command("package", qwen2, "--bake", "--out", "f.zip")
    assert (not (tmp_path / "cache/store").exists()) == is_early
    assert {path.name for path in tmp_path.iterdir()} <= {"cache"}


def test_what_cannot_be_baked_is_refused(qwen2, command, tmp_path, monkeypatch):
    (tmp_path / "notes.txt").touch()
    for out in (".", "notes.txt", "absent/image"):
        with pytest.raises(QuickthawError, match="name a new or empty folder"):
            command("package", qwen2, "--bake", "--out", out)
    with pytest.raises(QuickthawError, match="cannot be baked"):
        command("package", "--models", "store", "--bake", "--out", "image")
    monkeypatch.setenv("QUICKTHAW_BAKED", "elsewhere")
    with pytest.raises(QuickthawError, match="unset it"):
        command("package", qwen2, "--bake", "--out", "image")


def test_the_routes_of_a_gigabyte_match_a_sum_by_hand():
    snapshot, baked, store = routes.compare(10**9)["routes"]
    gigabytes = 3008 / 1024
    assert (store["seconds"], baked["where"]) == (pytest.approx(13.2), "into a container image")
    reads = 239 * 0.0004
    assert store["dollars_per_1000_starts"] == pytest.approx(13.2 * gigabytes / 60 + reads, 0.01)
    assert snapshot["dollars_per_month"] == pytest.approx(3.954 * gigabytes + 0.02, 0.001)


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([20e6], ["into the zip", "from a snapshot", "from S3"]),
        ([90e6, 90e6], ["into a container image", "from S3"]),
        ([9e9, 9e9], ["from S3"]),
        ([20e9], []),
    ],
)
def test_only_possible_routes_are_offered(sizes, expected):
    assert [each["where"] for each in routes.compare(*sizes)["routes"]] == expected


def test_the_zip_has_its_bytecode_whatever_pythons_variables_say(tmp_path, monkeypatch):
    def install(_, task, *rest):
        task.mkdir()
        (task / "module.py").touch()

    monkeypatch.setattr(package, "_install", install)
    monkeypatch.setattr(Target, "interpreter", lambda _: sys.executable)
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path / "elsewhere"))
    monkeypatch.setenv("PYTHONOPTIMIZE", "1")
    steps = []
    package.make(tmp_path / "f.zip", Target.parse(None, "x86_64"), (), report=steps.append)
    with zipfile.ZipFile(tmp_path / "f.zip") as archive:
        assert f"__pycache__/module.{sys.implementation.cache_tag}.pyc" in archive.namelist()
    assert [each.split()[0] for each in steps] == [
        "making",
        "installing",
        "compiling",
        "compressing",
    ]


def test_a_near_tie_goes_to_the_cheaper_route():
    (_, near), *_ = routes.lines(routes.compare(25_000_000))
    assert near.startswith("baked should be about as soon as SnapStart, and cheaper")
    (_, far), *_ = routes.lines(routes.compare(100_000_000))
    assert far.startswith("SnapStart should be soonest")


def test_an_image_is_priced_as_one_and_its_steps_are_reported(qwen2, capsys):
    from quickthaw.handlers.cli import main

    assert main(["package", str(qwen2), "--bake", "--out", "image"]) == 0
    steps = r"(?s)baking the weights.*making the wheels.*baked, into a container image"
    assert re.search(steps, capsys.readouterr().err)


def test_inspect_marks_its_routes_as_computed(qwen2, capsys, command):
    from quickthaw.handlers.cli import main

    main(["inspect", str(qwen2)])
    assert re.search(r"cold start +baked should be soonest.*computed", capsys.readouterr().out)
