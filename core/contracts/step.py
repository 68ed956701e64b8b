"""Defines the step: the unit of work that the scheduler gives to a backend."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from ..graph.ir import Value
from .decoding import Draw
from .quantization import Floats, Layout

Ints = NDArray[np.int32]

PAGE_TOKENS = 32
MOST_STATES = 16  # slots of recurrent state, in use or saved
STEP_TOKENS = 256  # longer prompts go in chunks, which bounds the activations' memory


def pages_for(tokens: int) -> int:
    """Returns how many pages of the KV cache hold this many tokens."""
    return -(-tokens // PAGE_TOKENS)


class Span(NamedTuple):
    """Describes one sequence's consecutive tokens in a step."""

    tokens: int
    past: int  # how many of the sequence's tokens its pages already hold
    pages: Sequence[int]  # the page table, long enough for past + tokens
    slot: int = 0  # the slot where ops write the sequence's recurrent state
    later: int = 0  # in an encoder, how many tokens after these the pages also hold
    saved: int | None = None  # a slot to start the state from; no span of the step writes it
    lora: object = None  # the adapter of these tokens, from this runner's `load_lora`
    image: range | None = None  # the places of an image's tokens, if these are among them
    encoder_pages: Sequence[int] = ()  # the page table that cross-attention reads

    @property
    def length(self) -> int:
        return self.past + self.tokens + self.later


class Embeddings(NamedTuple):
    """Replaces the input of the step's first layer, for the tokens in `rows`."""

    rows: Ints
    values: Floats


@dataclass(frozen=True)
class Step:
    """Describes a ragged batch. It exceeds `STEP_TOKENS` only to hold a whole `Span.image`."""

    tokens: Ints
    positions: Ints  # [axes, tokens], used only by RoPE; a single axis stands for all
    spans: Sequence[Span]
    rows: Ints  # the tokens to return a result for
    layers: range | None = None  # None is all; to start later, `embeddings` give every row
    embeddings: Embeddings | None = None
    hidden_states: list[Floats] | None = None  # gets the last layer's output for every token


class Packed(NamedTuple):
    """Holds a weight as its backend packed it. A vector is plain float32."""

    layout: Layout
    shape: tuple[int, ...]
    data: NDArray[np.uint8]


class Runner(Protocol):
    def run(self, step: Step) -> Floats:
        """Returns the logits of `step.rows`, or hidden states if the last layer is not run."""

    def run_stage(
        self, stage: int, given: Mapping[Value, Floats], step: Step
    ) -> dict[Value, Floats]:
        """Runs one stage of an encoder. Its outputs stay valid until the next call."""


@runtime_checkable
class DeviceSampler(Protocol):
    """Samples on the device, for a runner whose logits are costly to copy to the host."""

    def draw(self, step: Step, draws: Sequence[Draw]) -> Ints:
        """Returns a token for each of `step.rows`, or -1 where the logits are not finite."""


class Factors(NamedTuple):
    """Adds `x @ a.T @ b.T` to a `Linear`'s result, or to an `Embedding`'s, whose x is one-hot."""

    node: Value
    a: Floats  # [rank, inputs]
    b: Floats  # [outputs, rank], times the adapter's scale


@runtime_checkable
class LoraRunner(Protocol):
    def load_lora(self, factors: Iterable[Factors]) -> tuple[object, int]:
        """Returns an adapter for `Span.lora`, freed with its last reference, and its bytes.

        Steps run meanwhile, and `factors` may still be downloading.
        """
