"""The pool that unloads the least recently used model, with stand-ins for deployments."""

import random
import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from quickthaw import Unavailable
from quickthaw.handlers import process
from quickthaw.handlers.app.context import ChildEvent
from quickthaw.handlers.app.models import pool as pool_module
from quickthaw.handlers.app.models.pool import Pool
from support import servers


class Loading:
    """Reserves half of its size and then all of it, as a model's loader does."""

    def __init__(self, name, size, reserve):
        self.name, self.size = name, size
        self.load = process.in_background(lambda: (reserve(size // 2), reserve(size)))

    def is_whole(self):
        return self.load.done() and (None if self.load.exception() else True)


@contextmanager
def use(pool, name, size=10, cancelled=None):
    make = lambda reserve: Loading(name, size, reserve)  # noqa: E731
    with pool.use(name, make, cancelled or threading.Event()) as deployment:
        yield deployment


def request(pool, name, size=10):
    with use(pool, name, size) as deployment:
        deployment.load.result(30)
        return deployment


def names(pool):
    return "".join(each.name for each in pool.deployments())


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(pool_module, "_POLL_SECONDS", 0.002)
    monkeypatch.setattr(pool_module.gc, "collect", lambda: None)
    monkeypatch.setattr(process, "trim_heap", lambda: None)


def test_the_least_recently_used_leaves_first():
    pool = Pool(30)
    for name in "abcad":
        request(pool, name)
    assert names(pool) == "cad"
    request(pool, "e", size=100)  # it is larger than the pool, and runs alone
    assert names(pool) == "e"


def test_a_failed_load_leaves_before_any_that_works():
    pool = Pool(20)
    request(pool, "a")
    request(pool, "b").is_whole = lambda: None
    request(pool, "c")
    assert names(pool) == "ac"


def test_a_load_waits_for_a_running_request_and_stalls_no_other():
    pool = Pool(20)
    with ExitStack() as first, use(pool, "b") as b:
        first.enter_context(use(pool, "a")).load.result(30)
        b.load.result(30)
        with use(pool, "c") as c:
            assert request(pool, "b") is b
            with pytest.raises(TimeoutError):
                c.load.result(0.1)
            first.close()
            c.load.result(30)
    assert names(pool) == "cb"


def test_a_model_that_is_always_busy_makes_room_in_the_end(monkeypatch):
    monkeypatch.setattr(pool_module, "_PATIENCE_SECONDS", 0)
    pool, cancelled = Pool(10), threading.Event()
    cancelled.set()

    def is_refused():
        try:
            with use(pool, "a", cancelled=cancelled):
                return False
        except CancelledError:  # which it raises only if it must wait
            return True

    with ExitStack() as first:
        first.enter_context(use(pool, "a")).load.result(30)
        with use(pool, "b") as b:
            servers.wait_until(is_refused)
            first.close()
            b.load.result(30)
    assert not is_refused()


def test_a_nested_request_goes_before_a_load_that_waits_for_its_caller(monkeypatch):
    monkeypatch.setattr(pool_module, "_PATIENCE_SECONDS", 0)
    pool, outer = Pool(20), threading.Event()

    def nested(name):
        with use(pool, name, cancelled=ChildEvent(outer)) as deployment:
            deployment.load.result(30)

    with ExitStack() as first:
        first.enter_context(use(pool, "a", cancelled=outer)).load.result(30)
        with use(pool, "c", size=40) as large:
            servers.wait_until(lambda: pool._draining)
            for name in "ab":
                process.in_background(lambda name=name: nested(name)).result(10)
            first.close()
            large.load.result(30)


def test_of_two_nested_requests_that_wait_for_each_other_one_is_refused():
    pool, together = Pool(20), threading.Barrier(2)

    def run(own, other):
        with use(pool, own, cancelled=(outer := threading.Event())) as deployment:
            deployment.load.result(30)
            together.wait(30)
            with use(pool, other, cancelled=ChildEvent(outer)) as nested:
                return type(nested.load.exception(10))

    with ThreadPoolExecutor() as clients:
        assert Unavailable in list(clients.map(run, "ab", "cd"))


def test_a_nested_request_waits_for_others_only_for_a_time(monkeypatch):
    monkeypatch.setattr(pool_module, "_NESTED_SECONDS", 0.01)
    pool, outer = Pool(20), threading.Event()
    with use(pool, "a", cancelled=outer) as own, use(pool, "b") as other:
        own.load.result(30), other.load.result(30)
        with use(pool, "c", cancelled=ChildEvent(outer)) as nested:
            assert isinstance(nested.load.exception(10), Unavailable)


def test_a_load_that_nobody_waits_for_gives_up_its_turn():
    pool = Pool(10)
    with use(pool, "a") as a:
        a.load.result(30)
        with use(pool, "b") as b:
            pass
        assert isinstance(b.load.exception(30), CancelledError)
        assert names(pool) == "a"


@pytest.mark.parametrize("seed", range(3))
def test_under_any_load_every_request_ends_and_keeps_its_model(seed, monkeypatch):
    monkeypatch.setattr(pool_module, "_PATIENCE_SECONDS", 0.01)
    pool, draws = Pool(40), random.Random(seed)
    sizes = {name: draws.randrange(4, 20) for name in "abcdefghij"}
    running, lock = [], threading.Lock()

    def run(name):
        with use(pool, name, sizes[name]) as deployment:
            deployment.load.result(60)
            with lock:
                running.append(name)
                taken = sum(map(sizes.get, set(running)))
            time.sleep(0.001)
            with lock:
                running.remove(name)
            return taken, pool.peek(name) is deployment

    with ThreadPoolExecutor(12) as clients:
        taken, was_kept = zip(*clients.map(run, draws.choices(list(sizes), k=200)), strict=True)
    assert all(was_kept)
    assert max(sizes.values()) < max(taken) <= 40
