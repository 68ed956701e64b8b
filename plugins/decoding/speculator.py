"""Decides which steps get draft tokens, how many and from which proposer, and verifies them."""

import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from quickthaw import PagePolicy, Sampler, registered
from quickthaw.contracts.quantization import Floats
from quickthaw.contracts.step import PAGE_TOKENS, Step
from quickthaw.engine.batch import Chunk, ScheduledSequence
from quickthaw.engine.runtime import ModelRuntime
from quickthaw.engine.scheduler import MOST_UNREAD
from quickthaw.loading import Loader

if TYPE_CHECKING:
    from .draft_model import DraftModel

Proposer = Callable[[Sequence[int], int], list[int]]

_STEP_TOKENS = 12  # beyond a few, a token costs as much in a step as in a prompt
_MOST_REPEATED = 4  # tokens that a recurrent model runs again before a draft, after a rejection
_LONG_NGRAM_DRAFT = 4  # one this long follows a long match, and is better than a draft model's


class Speculator:
    """Adds draft tokens to the steps of one scheduler."""

    def __init__(self, pages: PagePolicy, is_recurrent: bool, is_on_gpu: bool) -> None:
        self._pages, self._is_recurrent = pages, is_recurrent
        # Drafts cost more with a state to roll back, or with logits to fetch from a GPU.
        self._needs_draft_model = is_recurrent or is_on_gpu
        self.draft_model: DraftModel | None = None
        self.drafted = self.accepted = 0  # tokens of any proposer, in all steps so far

    def use_draft_model(
        self, runtime: ModelRuntime, wait: Callable[[float | None], bool], loader: Loader
    ) -> None:
        """Takes the loader's `draft`, without loading it yet. `wait` is for the model's weights."""
        from .draft_model import DraftModel

        self._wait_for_weights = wait  # which must live as long as the runtime
        self.draft_model = DraftModel(weakref.proxy(runtime), weakref.proxy(wait), loader)

    def wait(self) -> None:
        if self.draft_model:
            self.draft_model.wait()

    def proposer(self, sampler: Sampler, cache_salt: str) -> Proposer:
        """Returns the proposer of one answer, whose tokens `sampler` chooses."""
        proposers = registered("proposers")
        by_ngram: Proposer = proposers["ngram"]()
        if not self.draft_model:
            return by_ngram
        # An MTP head keeps the last step's sequences, and so this, which must not keep it in turn.
        by_model: Proposer = proposers["draft-model"](
            weakref.proxy(self.draft_model), sampler, cache_salt, self._is_recurrent
        )

        def propose(tokens: Sequence[int], most: int) -> list[int]:
            copied = by_ngram(tokens, most)
            return copied if len(copied) >= _LONG_NGRAM_DRAFT else by_model(tokens, most) or copied

        return propose

    def add_drafts(self, chunks: list[Chunk]) -> list[Chunk]:
        """Adds draft tokens to a small decode step, in which they cost little."""
        most_pending = _MOST_REPEATED if self._is_recurrent else 1
        is_prefilling = any(each.sequence.pending > most_pending for each in chunks)
        if is_prefilling or (self._needs_draft_model and not self.draft_model):
            return chunks
        room = (_STEP_TOKENS - sum(each.stop - each.start for each in chunks)) // len(chunks)
        return [
            each._replace(draft=self._draft(each.sequence, room)) if each.rows else each
            for each in chunks
        ]

    def observe(self, chunks: Sequence[Chunk], step: Step) -> Step:
        """Returns the step to run, which may ask for the hidden states that an MTP head reads."""
        if not (self.draft_model and (runner := self.draft_model.runner)):
            return step
        try:
            return runner.observe(chunks, step)
        except Exception as error:
            self.draft_model.fail(error)
            return step

    def verify(self, chunk: Chunk, rows: Floats) -> None:
        """Extends a sequence for as long as its draft was right. `rows` are the draft's logits.

        Each token is sampled as usual. A right draft only means that its logits are already here.
        """
        sequence = chunk.sequence
        assert sequence.sampler
        self.drafted += len(chunk.draft)
        for draft_token, logits in zip(chunk.draft, rows, strict=True):
            if sequence.has_ended or draft_token != sequence.tokens[-1]:
                break
            self.accepted += 1
            sequence.cached += 1
            sequence.extend(sequence.sampler(logits))

    def _draft(self, sequence: ScheduledSequence, room: int) -> Sequence[int]:
        length = len(sequence.tokens)
        most = min(room, sequence.longest - length - 1, MOST_UNREAD - len(sequence.unread) - 1)
        if not sequence.proposer or sequence.table is None or most < 2:
            return ()
        try:
            draft = sequence.proposer(sequence.tokens, most)
            fits = length + len(draft) <= len(sequence.table) * PAGE_TOKENS
            if fits or self._pages.reserve(sequence.table, length + len(draft)):
                return draft
        except Exception as error:  # it belongs to this sequence, not to the caller that steps
            sequence.fail(error)
        return ()
