"""The scheduler: continuous batching, with prefix caching and speculative decoding.

It has no thread. Whichever caller lacks a token runs the next step, for everybody.
"""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from .. import defaults, registry, timeline
from ..contracts.decoding import PagePolicy
from ..contracts.quantization import Floats
from ..contracts.step import PAGE_TOKENS, DeviceSampler, Ints, Runner
from ..errors import QuickthawError
from .batch import Chunk, ScheduledSequence, Stage, one_step, step_of, whole_prompts

_MOST_SEQUENCES = 64  # in one step
_MOST_CHOICES = 12  # of one request in a step, while other requests wait for that step too
MOST_UNREAD = 16  # tokens that a sequence runs ahead of its reader


class StateCache(Protocol):
    """Assigns slots of recurrent state to sequences, and keeps those of cached prefixes."""

    @property
    def is_full(self) -> bool: ...
    def admit(self, sequence: ScheduledSequence, reusable: Sequence[int]) -> None: ...
    def begin(self, steps: Sequence[Sequence[Chunk]]) -> list[list[Chunk]]: ...
    def end(self, steps: Sequence[Sequence[Chunk]]) -> None: ...
    def release(self, sequence: ScheduledSequence) -> None: ...


class Scheduler:
    """Batches the sequences of many threads. `is_whole` says whether all weights are restored."""

    def __init__(
        self,
        runner: Runner,
        pages: PagePolicy,
        stages: Callable[[Sequence[Sequence[Chunk]]], Iterable[Stage]],
        is_whole: Callable[[], bool],
        states: StateCache | None = None,
    ) -> None:
        self._runner, self._pages, self._states = runner, pages, states
        self._device_sampler = runner if isinstance(runner, DeviceSampler) else None
        self._stages, self._is_whole = stages, is_whole
        make_speculator = registry.engine_parts[defaults.SPECULATOR]
        self.speculator = make_speculator(pages, bool(states), bool(self._device_sampler))
        self._changed = threading.Condition()
        self._is_stepping = self._was_exclusive = False
        self._waiters = self._exclusive_waiters = 0  # callers that wait for a token, or for `alone`
        self._arrivals: deque[ScheduledSequence] = deque()
        # These are in order of priority. Only the thread that steps may touch them.
        self._sequences: list[ScheduledSequence] = []

    def run(self, *sequences: ScheduledSequence) -> Generator[int, None, None]:
        """Yields each sequence's tokens in turn, until all end, are cancelled or this is closed."""
        try:
            self._arrivals.extend(sequences)
            for sequence in sequences:
                while self._await(sequence):
                    yield sequence.unread.popleft()
                if sequence.failure:
                    raise sequence.failure
        finally:
            for sequence in sequences:
                sequence.has_ended = True  # only a flag, since the garbage collector may run this

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Gives the caller exclusive use of the cores, in turns with the decoding steps."""
        with self._changed:
            self._exclusive_waiters += 1
            try:
                self._changed.wait_for(lambda: not self._is_stepping and not self._is_step_due())
            finally:  # even on Ctrl-C, or the others would wait for our turn
                self._exclusive_waiters -= 1
                self._changed.notify_all()
            self._is_stepping, self._was_exclusive = True, True
        try:
            yield
        finally:
            with self._changed:
                self._is_stepping = False
                self._changed.notify_all()

    def _is_step_due(self) -> bool:
        return self._was_exclusive and self._waiters > 0

    def _may_step(self) -> bool:
        return not self._is_stepping and (self._was_exclusive or not self._exclusive_waiters)

    def _await(self, sequence: ScheduledSequence) -> bool:
        """Runs steps until the sequence has a token or is over, and says whether it has a token."""
        while True:
            with self._changed:
                self._waiters += 1
                try:
                    self._changed.wait_for(
                        lambda: sequence.unread or sequence.is_over or self._may_step()
                    )
                finally:
                    self._waiters -= 1
                    if self._exclusive_waiters:
                        self._changed.notify_all()
                if sequence.unread or sequence.is_over:
                    return bool(sequence.unread)
                self._is_stepping, self._was_exclusive = True, False
            try:
                self._advance(self._schedule())
            finally:
                with self._changed:
                    self._is_stepping = False
                    self._changed.notify_all()

    def _schedule(self) -> list[ScheduledSequence]:
        """Chooses the next step's sequences, and reserves KV cache pages for their tokens."""
        while self._arrivals:
            self._sequences.append(self._arrivals.popleft())
        self._evict_finished()
        self._sequences = fair_order(self._sequences)
        admitted: list[ScheduledSequence] = []
        is_full = False  # once the KV cache is full, no later sequence is admitted
        choices = dict.fromkeys((each.request for each in self._sequences), 0)
        most_choices = _MOST_CHOICES if len(choices) > 1 else _MOST_SEQUENCES
        for sequence in self._sequences:
            if len(admitted) == _MOST_SEQUENCES:
                break
            if choices[sequence.request] == most_choices or _is_paused(sequence):
                continue
            is_new = sequence.table is None
            if is_new and (is_full or any(_will_cache_prefix(each, sequence) for each in admitted)):
                continue
            try:
                has_room = self._reuse_and_reserve(sequence)
            except Exception as error:  # the page policy failed, not the caller that steps
                sequence.fail(error)
                continue
            if has_room:
                admitted.append(sequence)
                choices[sequence.request] += 1
            else:
                is_full = True
        return admitted

    def _evict_finished(self) -> None:
        """Takes the pages of the sequences that are over, or whose recurrent state is unusable."""
        for sequence in list(self._sequences):
            is_over = sequence.is_over
            if is_over or not sequence.has_valid_state:
                self._evict(sequence)
            if is_over:
                self._sequences.remove(sequence)

    def _choose_preempted(self, sequence: ScheduledSequence) -> ScheduledSequence:
        """Chooses the sequence to preempt: a paused one, or else the last in line."""
        holders = [each for each in self._sequences if each.table is not None or each is sequence]
        return next(filter(_is_paused, holders), holders[-1])

    def _reuse_and_reserve(self, sequence: ScheduledSequence) -> bool:
        if sequence.table is None:
            # Logits are not cached, so each token whose logits are wanted is computed.
            reusable = sequence.tokens[: sequence.observed if sequence.observe else -1]
            if self._states:
                while self._states.is_full:
                    if (preempted := self._choose_preempted(sequence)) is sequence:
                        return False
                    self._evict(preempted)
                self._states.admit(sequence, reusable)
            else:
                sequence.table, sequence.cached = self._pages.match(reusable, sequence.scope)
        assert sequence.table is not None
        while not self._pages.reserve(sequence.table, len(sequence.tokens)):
            holders = [each for each in self._sequences if each.table is not None]
            self._evict(preempted := self._choose_preempted(sequence))
            if holders == [sequence]:  # it would wait for ever
                sequence.fail(QuickthawError("the page policy has lost pages; choose another"))
            if preempted is sequence:
                return False
        sequence.reused = sequence.cached if sequence.reused is None else sequence.reused
        return True

    def _evict(self, sequence: ScheduledSequence) -> None:
        table, sequence.table = sequence.table, None
        if table is not None:
            if self._states:
                self._states.release(sequence)
            try:
                self._pages.release(table, sequence.tokens[: sequence.cached], sequence.scope)
            except Exception as error:
                sequence.fail(error)

    def _advance(self, sequences: Sequence[ScheduledSequence]) -> None:
        # While weights arrive, whole prompts pass through each layer as soon as it is there.
        is_whole = bool(sequences) and self._is_whole()
        add_drafts = self.speculator.add_drafts
        steps = [add_drafts(one_step(sequences))] if is_whole else whole_prompts(sequences)
        steps = self._states.begin(steps) if self._states else steps
        try:
            drawn = self._draw(steps[0]) if is_whole else None
            results = self._compute(steps) if drawn is None else [drawn]
            for chunks, rows in zip(steps, results, strict=True):
                for chunk in chunks:
                    own, rows = rows[: chunk.rows], rows[chunk.rows :]
                    try:
                        self._apply_output(chunk, own)
                    except Exception as error:
                        chunk.sequence.fail(error)
        except Exception as error:
            for sequence in sequences:
                sequence.fail(error)
            return
        if self._states:
            self._states.end(steps)

    def _draw(self, chunks: Sequence[Chunk]) -> Ints | None:
        """Runs a step and samples on the device. Returns None if any sequence needs its logits."""
        sources = [chunk.sequence.draws for chunk in chunks if chunk.rows]
        if not (self._device_sampler and sources and all(sources)):
            return None
        # A draft needs its logits, and only `run` takes a step as long as an image may be.
        if any(chunk.draft or chunk.span.image for chunk in chunks):
            return None
        with timeline.span("run layers"):
            draws = [next(each) for each in sources if each]
            step = self.speculator.observe(chunks, step_of(chunks, Stage(), None))
            return self._device_sampler.draw(step, draws)

    def _compute(self, steps: Sequence[Sequence[Chunk]]) -> Iterator[Floats]:
        """Yields each step's logits in turn, since those of a whole prompt may not fit memory."""
        hidden: dict[int, Floats] = {}
        for stage in self._stages(steps):
            for index, chunks in enumerate(steps):
                with timeline.span("run layers"):
                    step = step_of(chunks, stage, hidden.get(index))
                    hidden[index] = self._runner.run(self.speculator.observe(chunks, step))
                if stage.is_last:
                    yield hidden.pop(index)

    def _apply_output(self, chunk: Chunk, rows: NDArray[Any]) -> None:
        """Applies a step's output to one sequence. `rows` are logits, or ids sampled on the GPU."""
        sequence = chunk.sequence
        if chunk.draft and not np.isfinite(rows).all():
            sequence.proposer = None  # an overflowing draft spoils the step, so retry without
            return
        _check_finite(rows[: len(rows) - len(chunk.draft)])
        # With recurrent state, a chunk whose draft is rejected runs again, so it is not shared.
        if sequence.table and chunk.stop - chunk.start > 1 and not chunk.draft:
            self._pages.share(sequence.table, sequence.tokens[: chunk.stop], sequence.scope)
        sequence.cached = chunk.stop  # before the sampler can fail: the pages now hold this much
        if sequence.observe and len(rows):
            sequence.observe(rows)
            sequence.observed, rows = chunk.stop, rows[-1:]
        if sequence.sampler and not sequence.pending and not sequence.failure:
            sequence.observe = None
            sequence.extend(int(rows[0]) if rows.ndim == 1 else sequence.sampler(rows[0]))
            self.speculator.verify(chunk, rows[1:])
        elif not sequence.pending:
            sequence.has_ended = True


def _check_finite(rows: NDArray[Any]) -> None:
    if not (rows >= 0 if rows.ndim == 1 else np.isfinite(rows)).all():
        raise QuickthawError(
            "the model's logits are non-finite (NaN or infinity), so its activations "
            "overflow; check the checkpoint, or try --backend torch, which keeps float32"
        )


def fair_order(sequences: list[ScheduledSequence]) -> list[ScheduledSequence]:
    """Orders sequences so that callers, and each caller's requests, take turns."""
    choices: defaultdict[object, Iterator[int]] = defaultdict(count)
    sequences = sorted(sequences, key=lambda sequence: next(choices[sequence.request]))
    places: defaultdict[str, Iterator[int]] = defaultdict(count)
    return sorted(sequences, key=lambda sequence: next(places[sequence.scope.partition("\0")[0]]))


def _is_paused(sequence: ScheduledSequence) -> bool:
    return sequence.may_pause and len(sequence.unread) >= MOST_UNREAD


def _will_cache_prefix(running: ScheduledSequence, waiting: ScheduledSequence) -> bool:
    """Says whether `running` is computing a prompt page that `waiting` could then reuse."""
    end = (running.cached // PAGE_TOKENS + 1) * PAGE_TOKENS
    return (
        running.pending > 1
        and running.scope == waiting.scope
        and end < len(waiting.tokens)
        and running.tokens[:end] == waiting.tokens[:end]
    )
