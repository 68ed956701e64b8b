"""Runs a step that is over `STEP_TOKENS` long, since the tokens of an image see each other."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np

from quickthaw import QuickthawError
from quickthaw.contracts.quantization import Floats
from quickthaw.contracts.step import STEP_TOKENS, Embeddings, Span, Step
from quickthaw.graph.ir import Graph
from quickthaw.graph.nodes import keeps_state

from .steps import layer_range

_NO_ROWS = np.empty(0, np.int32)


def is_long(step: Step) -> bool:
    return len(step.tokens) > STEP_TOKENS and any(span.image for span in step.spans)


def run_in_pieces(run: Callable[[Step], Floats], step: Step, graph: Graph) -> Floats:
    """Cuts a step into pieces that `run` takes, and passes them all through each layer in turn.

    A piece that continues an image runs twice: first only to cache its keys and values for the
    pieces before it. Those depend on the layer's input alone, so both runs write the same.
    """
    if any(map(keeps_state, graph.nodes)):
        raise QuickthawError("an image is too large for a model with state; lower max_pixels")
    pieces, layers = list(_pieces(step)), layer_range(step, graph)
    for layer in layers:
        pieces = [replace(each, layers=range(layer, layer + 1)) for each in pieces]
        for before, piece in pairwise(pieces):
            if before.spans[-1].later:
                run(replace(piece, rows=_NO_ROWS))
        if layer != layers[-1]:
            pieces = [_passed_on(run, each) for each in pieces]
    return np.concatenate([run(replace(each, hidden_states=step.hidden_states)) for each in pieces])


def _passed_on(run: Callable[[Step], Floats], piece: Step) -> Step:
    """Runs a piece's layer, and returns the piece with the result as its input."""
    rows = np.arange(len(piece.tokens), dtype=np.int32)
    return replace(piece, embeddings=Embeddings(rows, run(replace(piece, rows=rows))))


def _pieces(step: Step) -> Iterator[Step]:
    """Yields the step in pieces of `STEP_TOKENS`. Its `rows` must ascend."""
    for start in range(0, len(step.tokens), STEP_TOKENS):
        stop, embeddings = start + STEP_TOKENS, None
        if step.embeddings:
            rows, values = step.embeddings
            own = (start <= rows) & (rows < stop)
            embeddings = Embeddings(rows[own] - start, values[own])
        yield Step(
            step.tokens[start:stop],
            step.positions[:, start:stop],
            list(_spans_between(step, start, stop)),
            step.rows[(start <= step.rows) & (step.rows < stop)] - start,
            embeddings=embeddings,
        )


def _spans_between(step: Step, start: int, stop: int) -> Iterator[Span]:
    firsts = accumulate((span.tokens for span in step.spans), initial=0)
    for span, first in zip(step.spans, firsts, strict=False):
        done, end = max(start - first, 0), min(stop - first, span.tokens)
        if done < end:
            later = span.tokens - end if span.image else 0
            yield span._replace(tokens=end - done, past=span.past + done, later=later)
