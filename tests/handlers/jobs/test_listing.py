"""Listing and deleting jobs, and the limit on those that wait."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from quickthaw import QuickthawError
from quickthaw.artifact.records import digest
from quickthaw.handlers.jobs.listing import CALLERS
from quickthaw.handlers.jobs.store import RECORDS
from quickthaw.handlers.jobs.sweep import sweep
from quickthaw.plugins.stores.folder import FolderStore
from support import api_key, api_keys, batches, cli, jobs, refusal


def ids(service, headers=(), **query):
    page = jobs.send(service, "/v1/jobs", None, headers, query=query)[1]
    return [each["id"] for each in page["data"]], page["has_more"]


def test_a_caller_pages_through_its_own_jobs_and_deletes_them(serve, skip):
    service = serve(API_KEYS=api_keys(ann="a", bob="b"))
    ann, bob = ({"authorization": f"Bearer {api_key(each)}"} for each in "ab")
    first, second, third = (jobs.submit(service, **ann) for _ in range(3))
    other = jobs.submit(service, **bob)
    batches.create(service, batches.text(1), ann)
    assert ids(service, ann, limit="2") == ([third, second], True)
    assert ids(service, ann, order="asc", after=first) == ([second, third], False)
    assert jobs.send(service, f"/v1/jobs/{second}", None, ann, "DELETE")[1]["deleted"]
    assert ids(service, ann, after=second) == ([first], False)
    jobs.work(service)
    assert (ids(service, ann)[0], ids(service, bob)[0]) == ([third, first], [other])
    skip(8 * 24 * 3600)
    assert ids(service, ann) == ([], False)


@pytest.mark.parametrize("order", ["asc", "desc"])
def test_a_page_of_many_jobs_lists_only_those_of_its_time(service, skip, monkeypatch, order):
    store, made, listed = service.jobs.store, [], []
    monkeypatch.setattr("quickthaw.handlers.jobs.listing._FEW", 3)
    for _ in range(24):
        made.append(jobs.submit(service))
        skip(150)
    for id in made[::12]:  # as earlier code marked them
        (mark,) = (k for k, _, _ in store.backend.objects(CALLERS) if "by-time" in k and id in k)
        store.backend.delete(mark)
        store.backend.write(f"{CALLERS}/{digest('anonymous')}/jobs/{id}", b"")
    assert jobs.send(service, f"/v1/jobs/{made.pop(12)}", method="DELETE")[0] == 200

    def counted(*given):
        for each in objects(*given):
            listed.append(each[0])
            yield each

    objects, seen, has_more = FolderStore.objects, [], True
    monkeypatch.setattr(FolderStore, "objects", counted)
    while has_more:
        listed.clear()
        page, has_more = ids(service, order=order, limit="2", after=seen and seen[-1])
        seen += page
        assert sum("/job_" in each for each in listed) <= 12
    assert seen == made[:: 1 if order == "asc" else -1]


def test_the_marks_of_expired_jobs_are_swept_and_no_others(serve, skip, monkeypatch):
    monkeypatch.setattr("quickthaw.handlers.jobs.listing._FEW", 1)
    service = serve(JOB_HOURS=2)
    id = jobs.submit(service)
    skip(5400)
    jobs.work(service)
    skip(5400)
    sweep(service.jobs)
    assert ids(service)[0] == [id]
    skip(5400)
    sweep(service.jobs)
    assert not list(service.jobs.store.backend.objects(CALLERS))


@pytest.mark.parametrize("query", [{"limit": "0"}, {"limit": "²"}, {"after": "a"}, {"order": "up"}])
def test_a_bad_page_is_refused(service, query):
    status, reply, _ = jobs.send(service, "/v1/jobs", query=query)
    assert (status, reply["error"]["message"].split()[0]) == (400, *query)


def test_strangers_who_share_a_name_cannot_list(serve):
    service = serve(ANONYMOUS="on")
    paths = ("/v1/jobs", "/v1/batches", "/v1/files")
    assert [jobs.send(service, path)[0] for path in paths] == [403] * 3


def test_only_so_many_of_a_callers_jobs_and_batches_may_wait(serve, skip):
    def status(server=None, **headers):
        skip(1)
        return jobs.send(server or service, jobs.CHAT, jobs.ASK, jobs.ASYNC | headers)[0]

    service, key = serve(CALLER_JOBS=2, CALLER_BATCHES=1), {"idempotency-key": "a"}
    id = jobs.submit(service)
    assert [status(**key), status(), status(serve()), status(**key)] == [202, 429, 429, 202]
    jobs.send(service, f"/v1/jobs/{id}/cancel", {})
    assert [status(), status()] == [202, 429]
    again = {"input_file_id": batches.upload(service, batches.text(1)), "endpoint": jobs.CHAT}
    assert [jobs.send(service, "/v1/batches", again)[0] for _ in range(2)] == [200, 429]
    jobs.work(service)
    assert [status(), jobs.send(service, "/v1/batches", again)[0]] == [202, 200]


def test_jobs_that_are_still_being_stored_count_too(serve, skip, monkeypatch):
    service, reached, go_on = serve(CALLER_JOBS=2), threading.Semaphore(0), threading.Event()
    add, slow = service.jobs.store.add, [True, True]

    def slow_add(*arguments):
        if slow and slow.pop():
            reached.release()
            go_on.wait(60)
        return add(*arguments)

    monkeypatch.setattr(service.jobs.store, "add", slow_add)
    with ThreadPoolExecutor() as pool:
        first = [pool.submit(jobs.submit, service) for _ in range(2)]
        assert all(reached.acquire(timeout=60) for _ in first)
        skip(61)  # so that the store is listed again
        status = jobs.send(service, jobs.CHAT, jobs.ASK, jobs.ASYNC)[0]
        go_on.set()
    assert (status, set(ids(service)[0])) == (429, {each.result() for each in first})


def test_a_batch_that_is_refused_has_failed_or_is_cancelled_frees_its_place_with_no_worker(
    serve, skip
):
    service = serve(CALLER_BATCHES=1)
    absent = {"input_file_id": "file-typo", "endpoint": jobs.CHAT}
    assert jobs.send(service, "/v1/batches", absent)[0] == 404
    assert batches.fetch(service, batches.create(service, "[{}]"))["status"] == "failed"
    skip(1)
    for server in (service, service, serve()):
        id = batches.create(server, batches.text(1))
        assert jobs.send(server, f"/v1/batches/{id}/cancel", {})[1]["status"] == "cancelling"
    assert "no such batch" in batches.fetch(service, "batch_typo")["error"]["message"]


def test_the_command_line_refuses_a_mistyped_status_or_store(tmp_path, command):
    assert "cancelling" in refusal("jobs", "--status", "bogus")
    with pytest.raises(QuickthawError, match="typo has neither jobs nor models"):
        command("jobs", "--store", tmp_path / "typo")


def test_the_command_line_lists_and_deletes(service, command):
    job, batch = jobs.submit(service), batches.create(service, batches.text(2))
    assert [each["id"] for each in command("jobs")] == [batch, job]
    (row,) = cli("jobs", "ls", "--status", "in_progress").stdout.splitlines()
    assert row.endswith("anonymous  /v1/completions  0 of 2 answered, 0 failed")
    assert command("jobs", "--caller", "bob") == []
    with pytest.raises(QuickthawError, match="nothing was deleted"):
        command("jobs", "rm", job, "job_typo")
    command("jobs", "rm", job, batch)
    jobs.work(service)
    assert command("jobs") == []
    assert not list(service.jobs.store.backend.objects("jobs/batches"))


def test_the_command_line_lists_a_job_with_a_random_id_by_its_age(service, command):
    store, new = service.jobs.store, jobs.submit(service)
    store.add(old := store.read(new)._replace(id=f"job_{'f' * 32}"), b"")
    os.utime(Path(store.backend.url.removeprefix("file://"), RECORDS, old.id), (0, 1e9))
    assert [each["id"] for each in command("jobs")] == [new, old.id]
