"""Requeues the jobs whose messages were lost, and deletes the jobs, files and state that expire."""

import logging
import random
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain

from quickthaw import QuickthawError

from . import files, listing
from .batches import ending
from .batches.parts import PARTS, Parts
from .job import Job
from .service import JobService
from .store import KEYS, RECORDS, STATE

_MOST_READS = 1000  # in one sweep, drawn at random, so that a backlog costs no more than this
_HOUR = 3600
_THREADS = 8

_log = logging.getLogger("quickthaw")


def period(jobs: JobService) -> float:
    return 3 * jobs.lease_seconds


def sweep(jobs: JobService) -> None:
    """Sweeps the store, unless another process just has. With no jobs, it writes nothing."""
    store, grace = jobs.store, period(jobs)
    if store.has_open_jobs(jobs.queue_id) and store.claim_chore(jobs.queue_id, grace / 2):
        old = [each for each in store.open_jobs(jobs.queue_id) if each[1] > grace]
        drawn = random.SystemRandom().sample(old, min(len(old), _MOST_READS))
        _each(partial(_resend_if_overdue, jobs, id, age) for id, age in drawn)
    if store.has_any(RECORDS) and store.claim_chore("expiry", _HOUR):
        stored = chain(store.backend.objects(RECORDS), store.backend.objects(KEYS))
        _each(partial(_expire, jobs, key) for key, _, age in stored if age > jobs.lifetime)
        marks = _older(jobs, listing.CALLERS, jobs.lifetime)
        _each(partial(_drop_if_orphan, jobs, key) for key in marks)
        _each(partial(_drop_parts, jobs, id) for id in _batches_with_parts(jobs))
    if store.has_any(files.FILES) and store.claim_chore("files", _HOUR):
        kept = store.backend.objects(files.FILES)
        _each(partial(files.delete_if_expired, store, k, age) for k, _, age in kept if age > _HOUR)
    if store.has_any(STATE):
        sweep_state(jobs)


def sweep_state(jobs: JobService) -> None:
    """Deletes the saved state that has expired, unless another process has within the hour."""
    store = jobs.store

    def expire(key: str) -> None:
        if not store.state(key):
            store.delete_state(key)

    if store.claim_chore("state", _HOUR):
        old = _older(jobs, STATE, jobs.lifetime)
        _each(partial(expire, key.rpartition("/")[2]) for key in old)


def _resend_if_overdue(jobs: JobService, id: str, age: float) -> None:
    """Sends a new message for an overdue job, or closes a job that needs none."""
    now = time.time()

    def mark_overdue(job: Job) -> Job:
        """Marks an overdue job for resending, with exponential backoff of up to an hour."""
        due = max(job.due, job.ended or job.created)
        patience = min(max(period(jobs), job.nudged - due), _HOUR)
        is_overdue = not job.is_settled and now > max(due, job.nudged) + patience
        return job._replace(nudged=now) if is_overdue else job

    job = jobs.store.change(id, mark_overdue)
    if job and job.nudged == now:
        jobs.enqueue(job)
    elif (job and job.is_settled) or (not job and age > _HOUR):  # the latter has no record
        jobs.store.close(jobs.queue_id, id)


def _expire(jobs: JobService, key: str) -> None:
    folder, _, name = key.rpartition("/")
    if folder == KEYS:
        if not jobs.store.ticket(name):
            jobs.store.forget(name)
    elif (job := jobs.store.read(name)) and job.has_expired(time.time()):
        jobs.store.delete(job)
    elif job and not job.is_settled and time.time() > job.expires:
        _move_to_own_queue(jobs, job)


def _older(jobs: JobService, folder: str, seconds: float) -> list[str]:
    return [key for key, _, age in jobs.store.backend.objects(folder) if age > seconds]


def _drop_if_orphan(jobs: JobService, key: str) -> None:
    """Deletes the mark of an empty period, or one that has outlived its job, as after a crash."""
    store = jobs.store
    if not (store.read(key.rpartition("/")[2]) or listing.is_period_in_use(store.backend, key)):
        store.backend.delete(key)


def _batches_with_parts(jobs: JobService) -> set[str]:
    return {key.split("/")[-2].partition("-")[0] for key in _older(jobs, PARTS, _HOUR)}


def _drop_parts(jobs: JobService, id: str) -> None:
    """Deletes the parts of a batch that was never created, has expired or has ended."""
    if not (batch := jobs.store.read(id)):
        Parts(jobs.store.backend, id).delete()
    elif batch.ended:
        ending.clean_up(jobs, batch)


def _move_to_own_queue(jobs: JobService, job: Job) -> None:
    """Moves an expired job from an unserved queue to ours, whose worker fails it and reports so."""
    jobs.store.open(job._replace(line=jobs.queue_id))
    jobs.enqueue(jobs.store.change(job.id, lambda each: each._replace(line=jobs.queue_id)) or job)
    if job.line != jobs.queue_id:
        jobs.store.close(job.line, job.id)


def _each(chores: Iterable[Callable[[], None]]) -> None:
    def do(chore: Callable[[], None]) -> None:
        try:
            chore()
        except QuickthawError as error:
            _log.warning("the sweep has passed over a job: %s", str(error))

    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(do, chores))
