"""Runs the real zip on the local cloud, as the guide says and with the template's permissions."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import openai
import pytest
from standardwebhooks import Webhook

from quickthaw import QuickthawError
from quickthaw.artifact.stores import open_store
from quickthaw.handlers.jobs.job import Job
from quickthaw.handlers.jobs.store import JobStore
from quickthaw.infra import template
from quickthaw.infra.local import triggers
from quickthaw.infra.target import Target
from quickthaw.plugins.triggers.bucket import templates
from support import HELLO, ROOT, batches, cli, jobs, models, refusal, servers, stacks

PACKAGE, START, ASK, JOB, RELEASE = re.findall(
    r"```sh\n(.*?)```", (ROOT / "docs/deploying.md").read_text(), re.DOTALL
)
_WATCHER = "Resources.Watcher.Properties.Environment.Variables"
_ON_UPLOAD = {"url": "/v1/completions", "body": {"prompt": "{{text}}", "max_tokens": 2}}
_LOOSE = """
import quickthaw

@quickthaw.hookimpl
def quickthaw_preprocessors():
    return {"mine": lambda tokenizer: lambda prompt: prompt}
"""
_IN_TORCH = """
import quickthaw

class Slow(quickthaw.Kernel):
    op, library = "silu", "torch"

    def __call__(self, x):
        return x

@quickthaw.hookimpl
def quickthaw_kernels():
    return {"slow": Slow()}
"""


def shell(script, folder, **variables):
    command, variables = ["bash", "-ec", script], os.environ | variables
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.hub
@pytest.mark.long
def test_zip_works_as_the_guide_says_and_within_the_templates_permissions(
    qwen2, tmp_path, monkeypatch
):
    """Checks both in one test, since making the zip takes a minute."""
    try:
        Target.parse(None, "x86_64").interpreter()
    except QuickthawError as error:
        pytest.skip(str(error))
    plugin = shutil.copytree(ROOT / "examples/no-repeat", tmp_path / "no-repeat")
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", tmp_path / "site", plugin], check=True)
    (loose := tmp_path / "my plugin.py").write_text(_LOOSE)
    shell(PACKAGE, tmp_path, PYTHONPATH=str(tmp_path / "site"), QUICKTHAW_PLUGIN_FILES=str(loose))

    check_the_zip(tmp_path / "function.zip", tmp_path)
    follow_the_guide(tmp_path, qwen2)
    with servers.serving(servers.Hub(main=qwen2).handler()) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
        check_the_permissions(tmp_path, monkeypatch)


def check_the_zip(file, folder):
    with zipfile.ZipFile(file) as archive:
        names = set(archive.namelist())
        assert {each.external_attr >> 16 & 0o777 for each in archive.infolist()} == {0o644, 0o755}
        assert sum(each.file_size for each in archive.infolist()) < 150e6
        ours = [archive.extract(n, folder) for n in names if re.match(r"quickthaw/.*\.so$", n)]
    assert not [name for name in names if name.startswith(("torch", "triton"))]
    compiled = {
        re.sub(r"__pycache__/(.*)\.cpython-\d+\.pyc$", r"\1.py", n)
        for n in names
        if n.endswith(".pyc")
    }
    assert compiled == {name for name in names if name.endswith(".py")}
    symbols = subprocess.check_output(["objdump", "-T", *ours], text=True)
    assert (len(ours), max(map(int, re.findall(r"GLIBC_2\.(\d+)", symbols))) <= 17) == (2, True)


def follow_the_guide(folder, fine_tune):
    log, variables = folder / "local.log", folder / "function.local.env"
    with servers.running(["bash", "-c", f"exec {START}"], log, cwd=folder) as cloud:
        try:
            servers.eventually(lambda: re.search("ready at", log.read_text())[0], 180)
            assert "is running already" in refusal("local", folder / "function.zip")
            assert "Paris" in shell(ASK, folder)
            page = shell(f'. {variables}\ncurl -si "${{BASE_URL%v1}}"', folder)
            assert re.search(r"(?si)content-type: text/html.*<style>.+</style>.*</html>", page)
            job = json.loads(shell(f". {variables}\n{JOB}", folder))
            line = servers.eventually(lambda: re.search(r"^\{.*", log.read_text(), re.M)[0])
            assert (
                json.loads(line)["data"].items() >= {"id": job["id"], "status": "completed"}.items()
            )
            release = RELEASE.replace(models.MEDIUM, str(fine_tune))  # which builds at once
            listed = shell(f". {variables}\n{release}\nquickthaw ls", folder)
            assert re.search(r"135M-Instruct.* \d\.\d MB .* previous", listed)
        finally:
            cloud.send_signal(signal.SIGHUP)
            cloud.wait(30)
    assert not variables.exists()
    assert not Path(re.search(r"logs are in (.*)", log.read_text())[1]).exists()


def check_the_permissions(folder, monkeypatch):
    values = {
        **template.naming("acme/tiny"),
        f"{_WATCHER}.QUICKTHAW_BUCKET_TEMPLATES": json.dumps(_ON_UPLOAD),
        "Globals.Function.Environment.Variables.QUICKTHAW_USE": "preprocessor=mine",
    }
    path, short_lease = folder / "function.yaml", "\\g<0>\\1QUICKTHAW_LEASE_SECONDS: 2\n"
    text = re.sub(r"( +)QUICKTHAW_QUANT: .*\n", short_lease, path.read_text())  # for the sweep
    path.write_text(template.filled(text, values))
    (folder / "cloud").mkdir()
    cloud, webhooks = stacks.GuardedCloud(folder / "function.zip", folder / "cloud"), []
    with cloud.proxies, jobs.receiver() as receiver, cloud.running(0, webhooks.append) as ways:
        files = sorted((folder / "cloud/task").rglob("*"))

        def call(path, body=None, key=ways["API_KEY"], method=None, **headers):
            headers |= {"Authorization": f"Bearer {key}"}
            content = None if body is None else json.dumps(body).encode()
            try:
                request = Request(ways["BASE_URL"] + path, content, headers, method=method)
                with urlopen(request) as reply:
                    return reply.status, reply.read()
            except HTTPError as error:
                return error.code, error.read()

        ask = {"messages": HELLO, "max_tokens": 4, "logits_processors": {"no-repeat": {}}}
        assert call("/chat/completions", ask, key="wrong")[0] == 401
        servers.wait_until(lambda: call("/chat/completions", ask)[0] == 200)
        assert call("/chat/completions", ask | {"stream": True})[1].endswith(b"[DONE]\n\n")

        response = json.loads(call("/responses", {"input": "Hi", "max_output_tokens": 2})[1])["id"]
        assert call(f"/responses/{response}/input_items?limit=0")[0] == 400
        assert call(f"/responses/{response}", method="DELETE")[0] == 200

        replies = iter([503])  # so that a message has to wait
        receiver.answer = lambda: (next(replies, 200), {})
        job = json.loads(call("/chat/completions", ask | {"webhook": receiver.url})[1])["id"]
        servers.wait_until(receiver.accepted)
        last = receiver.deliveries[-1]
        assert Webhook(ways["WEBHOOK_SECRET"]).verify(last.body, last.headers)["data"]["id"] == job
        assert call(f"/jobs/{job}/redeliver", {})[0] == 200
        servers.wait_until(lambda: len(receiver.accepted()) == 2)

        run_a_batch(ways, receiver)

        for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
            monkeypatch.setenv(name, ways[name])
        upload_objects(open_store(ways["UPLOADS"]), webhooks)
        lose_a_job_and_sweep(cloud, JobStore(open_store(ways["QUICKTHAW_STORE"])), job)
        assert sorted((folder / "cloud/task").rglob("*")) == files  # as if it were read-only

    assert not cloud.refused
    granted = {(n, *each) for n in cloud.functions for each in stacks.grants(cloud.stack, n)}
    by_lambda = re.compile("logs:|sqs:(Receive|Delete|GetQueueAttr)")
    assert {each for each in granted - cloud.used if not by_lambda.match(each[1])} <= {
        ("Api", "s3:ListBucket", "Bucket"),  # so that what is missing is no refusal
        ("Worker", "s3:ListBucket", "Bucket"),
        ("Courier", "s3:ListBucket", "Bucket"),
        ("Watcher", "s3:ListBucket", "Bucket"),
        ("Watcher", "s3:ListBucket", "Uploads"),
        ("Worker", "s3:ListBucket", "Uploads"),
        ("Worker", "s3:AbortMultipartUpload", "Bucket/models/*"),  # for an upload of over 1 GB
        ("Worker", "s3:AbortMultipartUpload", "Uploads/out/*"),
        ("Watcher", "s3:DeleteObject", "Bucket/models/jobs/*"),  # for an error with no webhook
        ("Worker", "sqs:ChangeMessageVisibility", "Jobs"),  # if a job comes during the build
        ("Sweeper", "s3:DeleteObject", "Bucket/models/jobs/*"),  # after a week
        ("Sweeper", "sqs:SendMessage", "Webhooks"),  # as for Jobs, once the job has ended
    }


def run_a_batch(ways, receiver):
    keys = {"api_key": ways["API_KEY"], "webhook_secret": ways["WEBHOOK_SECRET"]}
    client, before = openai.OpenAI(base_url=ways["BASE_URL"], **keys), len(receiver.deliveries)
    batches.start_with_openai(client, receiver.url)
    batches.check_with_openai(client, servers.eventually(lambda: receiver.deliveries[before], 180))


def upload_objects(bucket, webhooks):
    line = {"custom_id": "a", "url": _ON_UPLOAD["url"], "body": _ON_UPLOAD["body"]}
    objects = {"a b+c.txt": b"Hi", "empty.txt": b"", "d.jsonl": json.dumps(line).encode()}
    for name, content in objects.items():
        bucket.write(f"in/{name}", content)
    servers.wait_until(lambda: len(webhooks) == len(objects))
    kinds = {json.loads(each)["type"] for each in webhooks}
    assert kinds == {"job.incomplete", "job.failed", "batch.completed"}
    assert json.loads(bucket.read("out/a b+c.txt.json"))["result"]["choices"]
    assert json.loads(bucket.read("out/empty.txt.json"))["error"]["code"] == "empty_object"
    assert json.loads(bucket.read("out/d.jsonl"))["response"]["status_code"] == 200


def lose_a_job_and_sweep(cloud, ledger, like):
    done = ledger.read(like)
    lost = Job("job_" + "0" * 32, done.caller, done.line, done.route, 1.0, 1e10, None, None)
    ledger.add(lost, json.dumps({"messages": HELLO, "max_tokens": 2}).encode())

    def is_found():
        triggers.schedule(cloud.functions["Sweeper"])
        return ledger.read(lost.id).ended

    servers.wait_until(is_found)
    assert ledger.read(lost.id).result


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--out", "function.tar"], "name a .zip file"),
        (["--out", "absent/f.zip"], "a folder that exists"),
        (["--out", "f.zip", "--python", "3.11"], "give --python 3.12, 3.13, 3.14"),
        (["--out", "f.zip", "--arch", "riscv"], "x86_64 or arm64"),
        (
            ["--out", "f.zip", "--use", "kernel=slow"],
            "written in torch, which no zip has room for: silu",
        ),
    ],
)
def test_what_cannot_be_packaged_is_refused_at_once(qwen2, tmp_path, monkeypatch, flags, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "slow.py").write_text(_IN_TORCH)
    assert cause in refusal("package", qwen2, "--plugin", "slow.py", *flags)
    assert not list(tmp_path.glob("f*"))


def test_upload_templates_go_into_the_zip_for_the_watcher(qwen2, tmp_path, monkeypatch, command):
    files = {}
    monkeypatch.setattr(
        "quickthaw.infra.package.make", lambda *given, **_: files.update(given[3]) or 0
    )
    (file := tmp_path / "uploads.json").write_text(json.dumps(_ON_UPLOAD), "utf-8-sig")
    made = command("package", qwen2, "--out", tmp_path / "f.zip", "--on-upload", file)
    variables = template.Stack(Path(made["template"])).functions()["Watcher"]["Variables"]
    (kept,) = templates.read(files[variables["QUICKTHAW_BUCKET_TEMPLATES"]])
    assert (kept.url, kept.body) == (_ON_UPLOAD["url"], _ON_UPLOAD["body"])


def test_the_local_cloud_names_what_it_lacks(tmp_path):
    assert "does not exist" in refusal("local", tmp_path / "f.zip")
    zipfile.ZipFile(tmp_path / "f.zip", "w").close()
    assert "f.yaml cannot be read" in cli("local", tmp_path / "f.zip", ok=False).stderr
