"""Checks the template as SAM expands it. test_deploying.py compares it with what the code does."""

import json
import pkgutil
import re
from graphlib import TopologicalSorter

import pytest
import yaml
from cfnlint.decode import cfn_yaml

from quickthaw import defaults
from quickthaw.handlers.jobs import webhooks, worker
from quickthaw.infra import template
from support import ROOT, stacks

STACK = template.Stack(template.FILE)
FUNCTIONS = STACK.functions()


def triggers(function):
    events = FUNCTIONS[function].get("Events", {}).values()
    return [e["Properties"]["Queue"]["GetAtt"].split(".")[0] for e in events if e["Type"] == "SQS"]


def expanded(**parameters):
    """Expands the template with SAM, filling in parameters as AWS::LanguageExtensions does."""
    from samtranslator.translator.transform import transform

    document = cfn_yaml.load(template.FILE)
    document["Globals"]["Function"]["CodeUri"] = "s3://uploads/function.zip"
    text = json.dumps(document["Resources"])
    for name, each in document["Parameters"].items():
        value = parameters.get(name, each["Default"])
        text = text.replace(json.dumps({"Ref": name}), json.dumps(value))
    return transform(document | {"Resources": json.loads(text)}, parameters, None)["Resources"]


def test_every_parameter_that_reaches_api_publishes_a_new_version():
    def version(**parameters):
        return expanded(**parameters)["ApiAliaslive"]["Properties"]["FunctionVersion"]

    others = {
        "Pin": "a" * 64,
        "MemorySize": 4096,
        "MostInstances": 5,
        "SnapStart": "PublishedVersions",
    }
    words = set(re.findall(r"\w+", json.dumps(FUNCTIONS["Api"])))
    assert words & cfn_yaml.load(template.FILE)["Parameters"].keys() == others.keys()
    usual = version()
    assert [name for name, value in others.items() if version(**{name: value}) == usual] == []
    assert version(Workers=9) == usual  # Lambda refuses a version in which nothing has changed


def test_sam_expands_the_template_and_the_url_leads_to_the_published_version():
    resources = expanded()
    assert resources["ApiUrl"]["Properties"]["TargetFunctionArn"] == {"Ref": "ApiAliaslive"}
    permissions = (r["Properties"] for r in resources.values() if r["Type"].endswith("Permission"))
    public = {(p["Action"], p["FunctionName"]["Ref"]) for p in permissions if p["Principal"] == "*"}
    assert public == {(f"lambda:InvokeFunction{each}", "ApiAliaslive") for each in ("", "Url")}


def test_nothing_that_a_function_writes_can_trigger_it_again():
    flow = TopologicalSorter()
    for name, function in FUNCTIONS.items():
        assert {e["Type"] for e in function.get("Events", {}).values()} <= {"SQS", "Schedule"}
        flow.add(name, *triggers(name))
        for action, resource in stacks.grants(STACK, name):
            flow.add(resource, name) if action == "sqs:SendMessage" else None
    order = list(flow.static_order())  # which raises on a cycle
    assert order.index("Api") < order.index("Worker") < order.index("Courier")


def test_no_function_may_write_what_the_bucket_reports():
    (sent,) = STACK.of_type("S3::Bucket")["Uploads"]["NotificationConfiguration"][
        "QueueConfigurations"
    ]
    assert sent["Filter"]["S3Key"]["Rules"] == [{"Name": "prefix", "Value": "in/"}]
    granted = (each for name in FUNCTIONS for each in stacks.grants(STACK, name))
    writes = {r for a, r in granted if r.startswith("Uploads") and re.match("s3:(?!Get|List)", a)}
    assert writes == {"Uploads/out/*"}


def test_the_public_function_writes_only_job_records():
    writes = {r for a, r in stacks.grants(STACK, "Api") if re.match("s3:(?!Get|List)", a)}
    assert writes == {"Bucket/models/jobs/*"}
    assert not [each for name in FUNCTIONS for each in stacks.grants(STACK, name) if "*" in each[0]]


def test_a_function_with_the_disk_for_a_multipart_upload_may_abort_it():
    from quickthaw.plugins.stores.s3_boto import _TRANSFER

    for name, function in FUNCTIONS.items():
        granted = stacks.grants(STACK, name)
        disk = function.get("EphemeralStorage", {"Size": 512})["Size"] << 20
        may_abort = {
            bool(stacks.granting(granted, "s3:AbortMultipartUpload", resource))
            for action, resource in granted
            if action == "s3:PutObject"
        }
        assert may_abort == {disk > _TRANSFER.multipart_threshold}, name


def test_template_defaults_suit_a_new_account():
    assert max(int(STACK.resolved(each["MemorySize"], {})) for each in FUNCTIONS.values()) <= 3008
    assert STACK.resolved({"Ref": "MostInstances"}, {}) == "0"
    assert STACK.resolved({"Ref": "SnapStart"}, {}) == "None"


def test_timeouts_are_long_enough_for_the_code():
    for name, function in FUNCTIONS.items():
        for queue in triggers(name):
            assert STACK.resources[queue]["Properties"]["VisibilityTimeout"] > function["Timeout"]
    # A delivery may begin until half of the time has gone.
    working = FUNCTIONS["Courier"]["Timeout"] - worker._MARGIN_SECONDS
    assert working / 2 > webhooks.TIMEOUT_SECONDS


def test_the_code_has_its_handler_and_reads_every_variable():
    files = (
        path
        for top in ("core", "handlers", "plugins/triggers")
        for path in (ROOT / top).rglob("*.py")
    )
    read = set(
        re.findall(
            r'(?:"QUICKTHAW_|(?:Setting|_mode)\(")([A-Z_]+)"',
            "".join(p.read_text() for p in files),
        )
    )
    read |= {option.upper() for option in defaults.OVERRIDES}
    service = yaml.safe_load((ROOT / "infra/service.yaml").read_text())
    names = {each["name"] for each in service["spec"]["template"]["spec"]["containers"][0]["env"]}
    for function in FUNCTIONS.values():
        assert callable(pkgutil.resolve_name(function["Handler"]))
        names |= function["Variables"].keys() - {"AWS_LAMBDA_EXEC_WRAPPER", "MOST_INSTANCES"}
    assert {name.removeprefix("QUICKTHAW_") for name in names} <= read


@pytest.mark.parametrize("name", ['a: "b" # ${c}', "é\n!Ref x", "010"])
def test_a_models_name_stays_text(name, tmp_path):
    template.write(tmp_path / "t.yaml", template.naming(name))
    functions = template.Stack(tmp_path / "t.yaml").functions().values()
    assert {each["Variables"].get("QUICKTHAW_MODEL") for each in functions} == {name, None}


def test_a_template_is_replaced_but_edits_to_it_are_not_lost(tmp_path):
    path = tmp_path / "function.yaml"
    for model in ("one", "other"):
        assert not template.write(path, template.naming(model))
    for count, edited in enumerate((path.read_text().replace("3008", "4096"), "{"), 1):
        path.write_text(edited)
        kept = template.write(path, template.naming("other"))
        assert (kept.name, kept.read_text()) == (f"function.yaml.{count}.old", edited)
