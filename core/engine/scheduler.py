"""The only generation loop: it batches sequences into steps, and knows pages but no tensors.

It has no thread. Whichever caller lacks a token runs the next step, for everybody.
"""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import timeline
from ..errors import QuickthawError
from ..layout import Floats
from ..step import PAGE_TOKENS, Drawer, Ints, Runner
from .batch import Chunk, Job, Stage, one_step, step_of, whole_prompts
from .parts import PagePolicy
from .states import States

_MOST_JOBS = 64  # in one step
_DRAFTED_STEP_TOKENS = 12  # beyond a few, a token costs as much in a step as in a prompt
_MOST_UNREAD = 16  # tokens that a job runs ahead of its reader


class Scheduler:
    """Safe between threads. `is_whole` says whether all the weights have arrived."""

    def __init__(
        self,
        runner: Runner,
        pages: PagePolicy,
        stages: Callable[[], Iterable[Stage]],
        is_whole: Callable[[], bool],
        state_slots: int = 0,
    ) -> None:
        self._states = States(state_slots, pages) if state_slots else None
        self._runner, self._pages = runner, pages
        self._drawer = runner if isinstance(runner, Drawer) else None
        self._stages, self._is_whole = stages, is_whole
        self._changed = threading.Condition()
        self._is_stepping = self._was_outsider = False
        self._waiters = self._outsiders = 0  # for a token, and for the cores `alone`
        self._arrivals: deque[Job] = deque()
        self._jobs: list[Job] = []  # by priority; only the thread that steps may touch them

    def run(self, job: Job) -> Generator[int, None, None]:
        """The job's tokens, to its end or until it is cancelled or this is closed."""
        try:
            self._arrivals.append(job)
            while True:
                self._await(job)
                if not job.unread:
                    break
                yield job.unread.popleft()
            if job.failure:
                raise job.failure
        finally:
            job.has_ended = True  # and no more, as the garbage collector may call at any moment

    def logits(self, job: Job) -> Floats:
        list(self.run(job))
        logits, job.logits = job.logits, []
        return logits[0] if len(logits) == 1 else np.concatenate(logits)

    def finish(self, jobs: Sequence[Job]) -> None:
        """Runs jobs that have no sampler, together, to their ends."""
        try:
            self._arrivals.extend(jobs)
            for job in jobs:
                self._await(job)
                if job.failure:
                    raise job.failure
        finally:
            for job in jobs:
                job.has_ended = True

    @contextmanager
    def alone(self) -> Iterator[None]:
        """The cores, between two steps. Whoever waits for a token has a step in between."""
        with self._changed:
            self._outsiders += 1
            try:
                self._changed.wait_for(lambda: not self._is_stepping and not self._is_owed())
            finally:  # even on Ctrl-C, or the others would wait for our turn
                self._outsiders -= 1
                self._changed.notify_all()
            self._is_stepping, self._was_outsider = True, True
        try:
            yield
        finally:
            with self._changed:
                self._is_stepping = False
                self._changed.notify_all()

    def _is_owed(self) -> bool:
        return self._was_outsider and self._waiters > 0

    def _may_step(self) -> bool:
        return not self._is_stepping and (self._was_outsider or not self._outsiders)

    def _await(self, job: Job) -> None:
        while True:
            with self._changed:
                self._waiters += 1
                try:
                    self._changed.wait_for(lambda: job.unread or job.is_over or self._may_step())
                finally:
                    self._waiters -= 1
                    if self._outsiders:
                        self._changed.notify_all()
                if job.unread or job.is_over:
                    return
                self._is_stepping, self._was_outsider = True, False
            try:
                self._advance(self._admitted())
            finally:
                with self._changed:
                    self._is_stepping = False
                    self._changed.notify_all()

    def _admitted(self) -> list[Job]:
        """The jobs to advance, each with the pages for all of its tokens."""
        while self._arrivals:
            self._jobs.append(self._arrivals.popleft())
        for job in [job for job in self._jobs if job.is_over]:
            self._evict(job)
            self._jobs.remove(job)
        for job in [job for job in self._jobs if not job.is_sound]:  # as after Ctrl-C
            self._evict(job)
        self._jobs = _in_turns(self._jobs)
        admitted: list[Job] = []
        is_full = False  # then nobody new overtakes the job that found it so
        for job in self._jobs:
            if _is_paused(job) or len(admitted) == _MOST_JOBS:
                continue
            if job.table is None and (is_full or any(_will_fill(each, job) for each in admitted)):
                continue
            try:
                has_room = self._make_room(job)
            except Exception as error:  # of the page policy, and not the fault of whoever steps
                job.failure, job.has_ended = error, True
                continue
            admitted += [job] * has_room
            is_full |= not has_room
        return admitted

    def _victim(self, job: Job) -> Job:
        """Who gives up its place, to compute it again later: the paused, then the last in line."""
        holders = [each for each in self._jobs if each.table is not None or each is job]
        return next(filter(_is_paused, holders), holders[-1])

    def _make_room(self, job: Job) -> bool:
        if job.table is None:
            # The last token is always computed, since its logits are not cached.
            reusable = job.tokens[:-1] if job.sampler else []
            if self._states:
                while self._states.is_full:
                    if (victim := self._victim(job)) is job:
                        return False
                    self._evict(victim)
                self._states.admit(job, reusable)
            else:
                job.table, job.cached = self._pages.match(reusable, job.scope)
        assert job.table is not None
        while not self._pages.reserve(job.table, len(job.tokens)):
            holders = [each for each in self._jobs if each.table is not None]
            self._evict(victim := self._victim(job))
            if holders == [job]:  # it would wait for ever
                job.failure = QuickthawError("the page policy has lost pages; choose another")
                job.has_ended = True
            if victim is job:
                return False
        job.reused = job.cached if job.reused is None else job.reused
        return True

    def _evict(self, job: Job) -> None:
        table, job.table = job.table, None
        if table is not None:
            if self._states:
                self._states.release(job)
            try:
                self._pages.release(table, job.tokens[: job.cached], job.scope)
            except Exception as error:
                job.failure, job.has_ended = error, True
        if not job.is_over:
            job.logits = []

    def _advance(self, jobs: Sequence[Job]) -> None:
        # While weights arrive, whole prompts pass through each layer as soon as it is there.
        is_whole = bool(jobs) and self._is_whole()
        steps = [self._with_drafts(one_step(jobs))] if is_whole else list(whole_prompts(jobs))
        steps = self._states.begin(steps) if self._states else steps
        try:
            drawn = self._draw(steps[0]) if is_whole else None
            results = self._compute(steps) if drawn is None else [drawn]
        except Exception as error:
            for job in jobs:
                job.failure, job.has_ended = error, True
            return
        for chunks, rows in zip(steps, results, strict=True):
            for chunk in chunks:
                own, rows = rows[: chunk.rows], rows[chunk.rows :]
                try:
                    self._take(chunk, own)
                except Exception as error:
                    chunk.job.failure, chunk.job.has_ended = error, True
        if self._states:
            self._states.end(steps)

    def _with_drafts(self, chunks: list[Chunk]) -> list[Chunk]:
        """A step of few tokens waits for memory, so guesses ride along for little.

        Not where a wrong one would spoil a state, or where the logits are costly to fetch.
        """
        if self._states or self._drawer or any(each.job.pending > 1 for each in chunks):
            return chunks
        room = _DRAFTED_STEP_TOKENS // len(chunks) - 1
        return [each._replace(draft=self._draft(each.job, room)) for each in chunks]

    def _draft(self, job: Job, room: int) -> Sequence[int]:
        most = min(room, job.longest - len(job.tokens) - 1, _MOST_UNREAD - len(job.unread) - 1)
        if not job.drafter or job.table is None or most < 2:
            return ()
        try:
            draft = job.drafter(job.tokens, most)
            is_lacking = len(job.tokens) + len(draft) > len(job.table) * PAGE_TOKENS
            if not is_lacking or self._pages.reserve(job.table, len(job.tokens) + len(draft)):
                return draft
        except Exception as error:  # and not the fault of whoever steps
            job.failure, job.has_ended = error, True
        return ()

    def _draw(self, chunks: Sequence[Chunk]) -> Ints | None:
        """The next tokens, unless someone needs the logits."""
        sources = [chunk.job.draws for chunk in chunks if chunk.rows]
        if not (self._drawer and sources and all(sources)):
            return None
        with timeline.span("run layers"):
            draws = [next(each) for each in sources if each]
            return self._drawer.draw(step_of(chunks, Stage(), None), draws)

    def _compute(self, steps: Sequence[Sequence[Chunk]]) -> list[Floats]:
        results: dict[int, Floats] = {}  # each step's hidden states, and at last its logits
        for stage in self._stages():
            with timeline.span("run layers"):
                for index, chunks in enumerate(steps):
                    results[index] = self._runner.run(step_of(chunks, stage, results.get(index)))
        return list(results.values())

    def _take(self, chunk: Chunk, rows: NDArray[Any]) -> None:
        """Of logits, or else of tokens that are drawn already."""
        job = chunk.job
        if chunk.draft and not np.isfinite(rows).all():
            job.drafter = None  # a guess that overflows spoils its neighbours, so try again without
            return
        _check_finite(rows[: len(rows) - len(chunk.draft)])
        if job.table and chunk.stop - chunk.start > 1:
            self._pages.share(job.table, job.tokens[: chunk.stop], job.scope)
        job.cached = chunk.stop  # before the sampler can fail: the pages now hold this much
        if not job.sampler:
            job.logits.append(rows)
        elif len(rows):
            job.extend(int(rows[0]) if rows.ndim == 1 else job.sampler(rows[0]))
            # Each token is chosen as ever. A right guess only means that its logits are here.
            for guess, logits in zip(chunk.draft, rows[1:], strict=True):
                if job.has_ended or guess != job.tokens[-1]:
                    break
                job.cached += 1
                job.extend(job.sampler(logits))
        if not job.pending:
            job.has_ended = True


def _check_finite(rows: NDArray[Any]) -> None:
    if not (rows >= 0 if rows.ndim == 1 else np.isfinite(rows)).all():
        raise QuickthawError(
            "the model's logits are non-finite (NaN or infinity), so its activations "
            "overflow; check the checkpoint, or try --backend torch, which keeps float32"
        )


def _in_turns(jobs: list[Job]) -> list[Job]:
    """Each scope's oldest, then each one's second, so that no caller can shut out another."""
    places: defaultdict[str, Iterator[int]] = defaultdict(count)
    return sorted(jobs, key=lambda job: next(places[job.scope]))


def _is_paused(job: Job) -> bool:
    return job.may_pause and len(job.unread) >= _MOST_UNREAD


def _will_fill(running: Job, waiting: Job) -> bool:
    """Whether one is computing a page of its prompt that the other could then share."""
    end = (running.cached // PAGE_TOKENS + 1) * PAGE_TOKENS
    return (
        running.pending > 1
        and running.scope == waiting.scope
        and end < len(waiting.tokens)
        and running.tokens[:end] == waiting.tokens[:end]
    )
