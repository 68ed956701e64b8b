"""Runs a draft model's steps, and keeps its KV cache in line with the answers that it follows."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from quickthaw.contracts.quantization import Floats
from quickthaw.contracts.step import PAGE_TOKENS, STEP_TOKENS, Span, Step
from quickthaw.engine.batch import Chunk
from quickthaw.engine.runtime import ModelRuntime
from quickthaw.graph import nodes

from .prefix_caching import SharedPrefixes

MOST_ANSWERS = 4  # that keep their place in the cache; the least recently drafted gives way
_DRAFT_SLOT = 0  # holds the recurrent state after draft tokens, so that an answer's own survives


@dataclass(eq=False)
class DraftSequence:
    """Describes what the draft model's cache holds of one answer."""

    scope: str  # the cache salt
    tokens: list[int] = field(default_factory=list)
    drafted: list[int] = field(default_factory=list)  # follow `tokens`, and may be rejected
    table: list[int] = field(default_factory=list)
    slot: int = 0


class Drafter(Protocol):
    """Gives the logits of draft tokens, from a draft model or a multi-token prediction head."""

    def observe(self, chunks: Sequence[Chunk], step: Step) -> Step: ...
    def follow(
        self, sequence: DraftSequence, tokens: Sequence[int], most: int
    ) -> Floats | None: ...
    def extend(self, sequence: DraftSequence, token: int) -> Floats: ...


class DraftRunner:
    """Is used only inside the target's steps, and so by one thread at a time."""

    def __init__(self, runtime: ModelRuntime, state_slots: int) -> None:
        self._runner, self._vocabulary = runtime.runner, runtime.vocabulary
        self._context = runtime.context
        self._pages = SharedPrefixes(runtime.pages, PAGE_TOKENS, kept=runtime.pages // 2)
        self._is_recurrent = any(map(nodes.keeps_state, runtime.graph.nodes))
        self._slots = range(1, state_slots if self._is_recurrent else MOST_ANSWERS + 1)
        self._held: dict[DraftSequence, None] = {}  # the most recently used last

    def observe(self, chunks: Sequence[Chunk], step: Step) -> Step:
        """Returns the target's step as it is, since a draft model needs only the tokens."""
        return step

    def follow(self, sequence: DraftSequence, tokens: Sequence[int], most: int) -> Floats | None:
        """Returns the logits after `tokens`, with room for `most` draft tokens to follow.

        It runs one step, so it returns None until it has caught up with a long prompt.
        """
        if len(tokens) + most > self._context or not self._slots:
            return None
        self._hold(sequence, tokens)
        while not self._pages.reserve(sequence.table, len(tokens) + most):
            if (oldest := next(iter(self._held))) is sequence:
                return None
            self._release(oldest)
        if not self._is_recurrent:  # the accepted draft tokens are in the cache already
            for drafted, token in zip(
                sequence.drafted, tokens[len(sequence.tokens) : -1], strict=False
            ):
                if drafted != token:
                    break
                sequence.tokens.append(token)
        sequence.drafted, past = [], len(sequence.tokens)
        if not (new := tokens[past : past + STEP_TOKENS]):
            return None
        logits = self._run(new, Span(len(new), past, sequence.table, sequence.slot))
        sequence.tokens += new
        if len(new) >= PAGE_TOKENS:
            self._pages.share(sequence.table, sequence.tokens, sequence.scope)
        return logits if len(sequence.tokens) == len(tokens) else None

    def extend(self, sequence: DraftSequence, token: int) -> Floats:
        """Returns the logits after one more draft token."""
        past = len(sequence.tokens) + len(sequence.drafted)
        saved = None if sequence.drafted else sequence.slot
        sequence.drafted.append(token)
        return self._run([token], Span(1, past, sequence.table, _DRAFT_SLOT, saved=saved))

    def _hold(self, sequence: DraftSequence, tokens: Sequence[int]) -> None:
        if sequence in self._held:
            del self._held[sequence]
        else:
            if len(self._held) == len(self._slots):
                self._release(next(iter(self._held)))
            sequence.slot = min({*self._slots} - {each.slot for each in self._held})
            reusable = () if self._is_recurrent else tokens[:-1]
            sequence.table, cached = self._pages.match(reusable, sequence.scope)
            sequence.tokens, sequence.drafted = list(tokens[:cached]), []
        self._held[sequence] = None

    def _release(self, sequence: DraftSequence) -> None:
        del self._held[sequence]
        self._pages.release(sequence.table, sequence.tokens, sequence.scope)

    def _run(self, tokens: Sequence[int], span: Span) -> Floats:
        # An image's tokens, and any that only the target has, become others: a draft may be wrong.
        ids = np.array(tokens, np.int32).clip(0, self._vocabulary - 1)
        positions = np.arange(span.past, span.length, dtype=np.int32)[None]
        span = span if self._is_recurrent else span._replace(slot=0, saved=None)
        last = np.array([len(ids) - 1], np.int32)
        logits: Floats = self._runner.run(Step(ids, positions, [span], last))[0]
        return logits
