import os
import shutil
import sys
import uuid
from pathlib import Path

import pytest
from hypothesis import settings

from support import models, servers

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")


def pytest_configure(config):
    config.addinivalue_line("markers", "hub: downloads a real model from the Hugging Face Hub")
    config.addinivalue_line("markers", "native: also run under the sanitizers")
    # No test may reach a real cloud, or see the developer's settings.
    for name in list(os.environ):
        if name.startswith(("AWS_", "QUICKTHAW_")):
            del os.environ[name]
    os.environ.update(
        AWS_ACCESS_KEY_ID=servers.ACCESS_KEY,
        AWS_SECRET_ACCESS_KEY=servers.SECRET_KEY,
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_ENDPOINT_URL=servers.nowhere(),
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        PATH=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
    )


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that lacks a tool")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", str(report.longrepr[2])
    return report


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
    with servers.s3(tmp_path_factory.mktemp("s3")) as endpoint:
        yield endpoint


@pytest.fixture
def s3_store(s3_endpoint, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_endpoint)
    return f"s3://{servers.BUCKET}/{uuid.uuid4().hex}/my models"


@pytest.fixture
def plugin():
    """Registers objects with hooks, for the length of a test."""
    from quickthaw import registry

    registered = []

    def register(instance):
        registered.append(instance)
        registry.manager().register(instance, type(instance).__name__)

    yield register
    for instance in registered:
        registry.manager().unregister(instance)
