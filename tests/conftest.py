import atexit
import fcntl
import gc
import json
import os
import shutil
import sys
import uuid
from pathlib import Path

# Before numpy and torch load: their threads would spin on cores that other tests need.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest
from hypothesis import settings
from hypothesis.internal.conjecture import providers

from support import faults, google, models, servers

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")
# Or it draws constants from the modules that earlier tests imported, which differ on each run.
providers.is_local_module_file = lambda _: False


def pytest_configure(config):
    gc.set_threshold(20_000)  # or a fifth of importing torch and transformers is collecting
    config.addinivalue_line("markers", "hub: downloads a real model from the Hugging Face Hub")
    config.addinivalue_line("markers", "native: also run under the sanitizers")
    config.addinivalue_line("markers", "gpu: runs on a real GPU under --gpu")
    config.addinivalue_line("markers", "slow: runs only with --slow")
    config.addinivalue_line("markers", "soak: others stand in for it, except under --soak")
    config.addinivalue_line("markers", "long: starts first, so that it does not end alone")
    servers.isolate_from_clouds()
    if not config.getoption("--gpu"):  # or `auto` would take it, and round as a GPU does
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that lacks a tool")
    parser.addoption("--fresh", action="store_true", help="no bytecode has been compiled yet")
    parser.addoption("--gpu", action="store_true", help="run the tests marked gpu on a GPU")
    parser.addoption("--simulated-gpu", action="store_true", help="or on the simulated driver")
    parser.addoption("--instruction-set", help="leave out the cases for the others")
    parser.addoption("--slow", action="store_true", help="run those that CI has no time for too")
    parser.addoption("--soak", type=int, default=1, help="above 1: more rounds, and every case")


@pytest.hookimpl(wrapper=True)
def pytest_collection(session):
    """Lets one worker collect first under --fresh, so that the bytecode is compiled once."""
    config = session.config
    if not (config.getoption("--fresh") and hasattr(config, "workerinput")):
        return (yield)
    with (Path(config.getoption("basetemp")).parent / "collected").open("a") as marker:
        fcntl.flock(marker, fcntl.LOCK_EX)
        if not marker.seek(0, os.SEEK_END):
            from transformers import LlamaModel  # noqa: F401

            marker.write("yes")
            return (yield)
    return (yield)


def pytest_itemcollected(item):
    if {"on", "triton_tolerance"} & set(item.fixturenames):
        item.add_marker("gpu")


def pytest_collection_modifyitems(config, items):
    wanted = {"slow": config.getoption("--slow"), "soak": config.getoption("--soak") > 1}
    only = config.getoption("--instruction-set")

    def is_wanted(item):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        if only and params.get("instruction_set", only) != only:
            return False
        return all(wanted.get(marker.name, True) for marker in item.iter_markers())

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, list(items))
    items.sort(key=lambda item: not item.get_closest_marker("long"))


def pytest_collection_finish():
    gc.freeze()  # so that no later collection walks through all those modules
    atexit.register(gc.unfreeze)  # or Triton reports its objects as leaked


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", str(report.longrepr[2])
    return report


@pytest.fixture(autouse=True, scope="module")
def _freeze_earlier_objects():
    """Keeps each `gc.collect()` from walking through all that earlier test files have imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def soak(request):
    return request.config.getoption("--soak")


@pytest.fixture
def simulate(monkeypatch):
    """Returns a function that installs a simulated driver with cards of some architectures."""
    from support import cuda

    yield lambda *architectures, **options: cuda.install(monkeypatch, architectures, **options)
    cuda.forget()


@pytest.fixture
def triton_tolerance(pytestconfig, request):
    """Returns the error allowed in a whole model's output, which a GPU rounds to bfloat16."""
    pytest.importorskip("triton")
    if is_simulated := pytestconfig.getoption("--simulated-gpu"):
        request.getfixturevalue("simulate")(90)
    return 3e-2 if is_simulated or pytestconfig.getoption("--gpu") else 1e-4


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("QUICKTHAW_CACHE", str(tmp_path / "cache"))
    yield tmp_path / "cache"
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)


@pytest.fixture(scope="session")
def qwen2(tmp_path_factory):
    """A tiny checkpoint that all tests share, so none may change it."""
    return models.save(tmp_path_factory.mktemp("qwen2"), "qwen2")


@pytest.fixture
def checkpoint(qwen2, tmp_path):
    """A copy to damage."""
    return shutil.copytree(qwen2, tmp_path / "my model")


@pytest.fixture(scope="session")
def s3_endpoint(tmp_path_factory):
    with servers.s3(tmp_path_factory.mktemp("s3")) as (_, endpoint):
        yield endpoint


@pytest.fixture
def s3_store(s3_endpoint, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_endpoint)
    return f"s3://{servers.BUCKET}/{uuid.uuid4().hex}/my models"


@pytest.fixture
def gcs(monkeypatch):
    """The emulator. Its `store` is a URL there."""
    with google.storage() as emulator:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", emulator.url)
        emulator.store = f"gs://{servers.BUCKET}/my models"
        yield emulator


@pytest.fixture
def proxy(s3_endpoint, s3_store, monkeypatch):
    """Makes the default store one in S3, behind a proxy that can spoil what passes."""
    with faults.proxy(s3_endpoint) as proxy:
        proxy.store = s3_store
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        monkeypatch.setenv("QUICKTHAW_STORE", s3_store)
        yield proxy


@pytest.fixture
def clock(monkeypatch):
    from support.clocks import StoppedClock

    return StoppedClock(monkeypatch)


@pytest.fixture
def hasty(monkeypatch):
    """For a store that will never answer well."""
    monkeypatch.setattr("quickthaw.contracts.store.PAUSES", (0, 0))


@pytest.fixture
def far(checkpoint, plugin):
    from support.remote import Remote

    plugin(source := Remote(checkpoint))
    return source


@pytest.fixture
def plugin():
    """Registers objects with hooks, for the length of a test."""
    from quickthaw.discovery import plugin_manager

    registered = []

    def register(instance):
        registered.append(instance)
        plugin_manager().hooks.register(instance, type(instance).__name__)

    yield register
    for instance in registered:
        plugin_manager().hooks.unregister(instance)
        plugin_manager().plugins.pop(type(instance).__name__, None)


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs a command in this process, which has the test's plugins, and returns its JSON."""
    from quickthaw.handlers import cli

    monkeypatch.setattr(cli.process, "tune_process", lambda: None)
    monkeypatch.setattr(cli.signal, "signal", lambda *_: None)
    monkeypatch.setenv("QUICKTHAW_DEBUG", "1")

    def run(*arguments):
        assert cli.main([*map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def release(far, command):
    """Builds a new version of the remote model, and returns its artifact's key."""
    from support.remote import NAME

    def next_version(*flags):
        far.publish_another_version()
        return command("build", NAME, *flags)["artifact"]

    return next_version
