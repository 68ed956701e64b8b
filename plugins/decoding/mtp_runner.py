"""Runs a multi-token prediction head on the hidden states of its model's steps.

As in vLLM, the head's row at a position is the model's hidden state there and the next token. Each
further draft token is paired with the head's own hidden state.
"""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from quickthaw import QuickthawError
from quickthaw.contracts.quantization import Floats
from quickthaw.contracts.step import PAGE_TOKENS, Embeddings, Packed, Runner, Span, Step
from quickthaw.engine.batch import Chunk, ScheduledSequence
from quickthaw.graph.ir import Graph
from quickthaw.graph.nodes import RmsNorm

from .draft_runner import MOST_ANSWERS, DraftSequence
from .prefix_caching import SharedPrefixes


class FinalNorm:
    """Applies a graph's last norm on the host, since a step gives the rows from before it."""

    def __init__(self, graph: Graph, weights: Mapping[str, Packed]) -> None:
        norm = next(node for node in graph.nodes if node.layer == graph.layers)
        if not isinstance(norm, RmsNorm) or not norm.weight:
            raise QuickthawError("a model and its head must have an RMSNorm before the LM head")
        self._scales = weights[norm.weight.name].data.view(np.float32) + np.float32(norm.shift)
        self._epsilon = np.float32(norm.epsilon)

    def __call__(self, x: Floats) -> Floats:
        normed: Floats = x / np.sqrt(np.square(x).mean(axis=1, keepdims=True) + self._epsilon)
        return normed * self._scales


@dataclass(eq=False)
class _Answer:
    """Describes what the head's KV cache holds of one answer.

    It lacks the positions of images, and those whose hidden states the head never saw.
    """

    owner: weakref.ref[ScheduledSequence]
    scope: str
    tokens: list[int]  # the owner's own list
    positions: list[int] = field(default_factory=list)  # of each cached row
    table: list[int] = field(default_factory=list)
    unread: tuple[list[int], Floats] | None = None  # the next rows' positions and hidden states

    def rows_for(self, sequence: ScheduledSequence, start: int) -> int:
        """Counts the rows that a new sequence could take over, if its step begins at `start`."""
        if self.scope != sequence.scope or ((owner := self.owner()) and not owner.is_over):
            return 0
        common = _common_length(self.tokens, sequence.tokens[: start + 1])
        return sum(position + 1 < common for position in self.positions)


class MtpRunner:
    """Is used only inside the model's steps, and so by one thread at a time."""

    def __init__(self, runner: Runner, pages: int, model_norm: FinalNorm, norm: FinalNorm) -> None:
        self._runner, self._model_norm, self._norm = runner, model_norm, norm
        self._pages = SharedPrefixes(pages, PAGE_TOKENS, kept=0)
        self._held: list[_Answer] = []  # the most recently used last
        self._observed: tuple[Sequence[Chunk], Step] | None = None
        self._draft: tuple[Span, int, Floats] | None = None  # the next draft token's row

    def observe(self, chunks: Sequence[Chunk], step: Step) -> Step:
        """Returns the model's next step, which asks for hidden states if the head has a use."""
        self._collect()
        for answer in list(self._held):
            if answer.unread:
                self._read(answer, drafts=0)
        if len(chunks) > MOST_ANSWERS or not any(each.sequence.proposer for each in chunks):
            return step
        self._observed = chunks, (step := replace(step, hidden_states=[]))
        return step

    def follow(self, sequence: DraftSequence, tokens: Sequence[int], most: int) -> Floats | None:
        """Returns the logits after `tokens`, or None if the latest hidden state is not here."""
        self._collect()
        for answer in self._held:
            if answer.tokens is tokens and answer.unread:
                return self._read(answer, most) if answer.unread[0][-1] == len(tokens) - 2 else None
        return None

    def extend(self, sequence: DraftSequence, token: int) -> Floats:
        """Returns the logits after one more token of the draft that `follow` has just begun."""
        assert self._draft
        span, position, hidden = self._draft
        logits = self._run([token], [position], self._norm(hidden), span, wants_logits=True)
        assert logits is not None
        return logits

    def _collect(self) -> None:
        """Keeps the last step's hidden states, as far as its tokens were accepted."""
        observed, self._observed = self._observed, None
        if not observed or not (outputs := observed[1].hidden_states):
            return
        rows = np.concatenate(outputs)
        for chunk in observed[0]:
            sequence, start, tokens = chunk.sequence, chunk.start, chunk.tokens
            own, rows = rows[: len(tokens)], rows[len(tokens) :]
            if not sequence.proposer or sequence.failure or not np.isfinite(own).all():
                continue
            answer, known = self._hold(sequence, start), sequence.tokens
            # A recurrent model repeats tokens after a rejection, and a preempted sequence does.
            first = max(start, answer.positions[-1] + 1 if answer.positions else 0)
            stop = start + _common_length(tokens, known[start : len(known) - 1])
            if positions := [at for at in range(first, stop) if known[at + 1] >= 0]:
                answer.unread = positions, self._model_norm(own[np.subtract(positions, start)])

    def _hold(self, sequence: ScheduledSequence, start: int) -> _Answer:
        """Returns a sequence's entry. A new one continues an ended answer that it begins with."""
        answer = next((each for each in self._held if each.owner() is sequence), None)
        if answer:
            self._held.remove(answer)
        else:
            answer = _Answer(weakref.ref(sequence), sequence.scope, sequence.tokens)
            counts = {each: each.rows_for(sequence, start) for each in self._held}
            if counts and counts[best := max(counts, key=counts.__getitem__)]:
                self._held.remove(best)
                answer.positions, answer.table = best.positions[: counts[best]], best.table
            elif len(self._held) == MOST_ANSWERS:
                self._clear(self._held.pop(0))
        self._held.append(answer)
        return answer

    def _clear(self, answer: _Answer) -> None:
        self._pages.release(answer.table, (), answer.scope)
        answer.positions, answer.table = [], []

    def _read(self, answer: _Answer, drafts: int) -> Floats | None:
        """Caches an answer's unread rows. With room for `drafts`, it returns the last's logits."""
        assert answer.unread
        (positions, hidden), answer.unread = answer.unread, None
        # An answer that is too long for the cache starts again from its latest tokens.
        to_clear = [*(each for each in self._held if each is not answer), answer]
        needed = len(positions) + drafts
        while not self._pages.reserve(answer.table, len(answer.positions) + needed):
            if not to_clear:
                return None
            self._clear(to_clear.pop(0))
        span = Span(len(positions), len(answer.positions), answer.table)
        answer.positions += positions
        tokens = [answer.tokens[at + 1] for at in positions]
        return self._run(tokens, positions, hidden, span, wants_logits=bool(drafts))

    def _run(
        self,
        tokens: list[int],
        positions: list[int],
        hidden: Floats,
        span: Span,
        wants_logits: bool,
    ) -> Floats | None:
        every_row, outputs = np.arange(len(tokens), dtype=np.int32), list[Floats]()
        step = Step(
            tokens=np.array(tokens, np.int32),
            positions=np.array([positions], np.int32),
            spans=[span],
            rows=every_row[-1:] if wants_logits else every_row[:0],
            embeddings=Embeddings(every_row, hidden),
            hidden_states=outputs if wants_logits else None,
        )
        logits = self._runner.run(step)
        if not wants_logits:
            return None
        self._draft = Span(1, span.length, span.pages), positions[-1] + 1, outputs[0][-1:]
        last: Floats = logits[0]
        return last


def _common_length(one: Sequence[int], other: Sequence[int]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(one), len(other)))
