"""The nodes that `ops` records and that every back end runs. Private, unlike `ops`."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from .graph import Graph, Library, Value, Weight

MOST_EXPERTS, MOST_CHOSEN, MOST_TAPS = 1024, 32, 16


@dataclass(frozen=True)
class Rotary:
    """Dimension i of a head turns with dimension i + len(frequencies); later ones stay."""

    frequencies: tuple[float, ...]  # radians per position
    amplitude: float = 1.0  # multiplies the cosines and sines
    axes: tuple[int, ...] = ()  # the axis of the positions that each frequency follows; else 0


@dataclass(eq=False, repr=False)
class Embedding(Value):
    weight: Weight
    by_position: bool = False  # within its sequence, and not by the token's id


@dataclass(eq=False, repr=False)
class Linear(Value):
    weight: Weight
    bias: Weight | None


@dataclass(eq=False, repr=False)
class RmsNorm(Value):
    weight: Weight | None
    epsilon: float
    shift: float  # added to the weights
    head_size: int


@dataclass(eq=False, repr=False)
class LayerNorm(Value):
    weight: Weight
    bias: Weight | None
    epsilon: float


class Given(Value):
    """Rows that the engine supplies to a stage of a tower."""


class Merge(Given):
    """Its input's rows, several to a row."""


class ExactGelu(Value):
    pass


class Silu(Value):
    pass


class Gelu(Value):
    """The approximation by tanh."""


class Sigmoid(Value):
    pass


class Tanh(Value):
    pass


@dataclass(eq=False, repr=False)
class Weighted(Value):
    """Times a vector, which repeats along the row."""

    weight: Weight


@dataclass(eq=False, repr=False)
class Slice(Value):
    """Column i is the input's column start + i // run * period + i % run."""

    start: int
    run: int
    period: int


class Join(Value):
    """Its inputs, side by side."""


@dataclass(eq=False, repr=False)
class Gather(Value):
    """Column i is the input's column order[i]."""

    order: Weight


@dataclass(eq=False, repr=False)
class Rope(Value):
    rotary: Rotary
    head_size: int


@dataclass(eq=False, repr=False)
class KVCache(Value):
    """Appends its inputs, keys and values, to the pages of their sequences."""

    head_size: int
    segments: int = 0  # in a tower, which way of cutting the rows makes the sequences
    per_token = False

    @property
    def heads(self) -> int:
        return self.width // self.head_size


@dataclass(eq=False, repr=False)
class Attention(Value):
    cache: KVCache
    scale: float
    causal: bool
    window: int | None


@dataclass(eq=False, repr=False)
class Experts(Value):
    """Its inputs are rows, and their scores. Of equal scores, the first is chosen."""

    gate: Weight  # [experts, outputs, inputs], as are the next two
    up: Weight
    down: Weight
    activation: type[Silu | Gelu]
    chosen: int
    normalizes: bool  # whether the softmax is over the chosen alone
    scales: Weight | None  # of each expert's result


@dataclass(eq=False, repr=False)
class Recurrent(Value):
    """Keeps float32 state for each sequence: see `Span.slot`."""

    state_floats: int


@dataclass(eq=False, repr=False)
class Convolution(Recurrent):
    weight: Weight  # [width, taps] as a vector; the last tap is the token's own

    @property
    def taps(self) -> int:
        return self.weight.shape[0] // self.width


@dataclass(eq=False, repr=False)
class DeltaRule(Recurrent):
    """Its inputs are queries, keys, values, time steps and strengths: see `ops.delta_rule`."""

    log_rates: Weight
    step_bias: Weight
    key_size: int

    @property
    def heads(self) -> int:
        return self.log_rates.shape[0]

    @property
    def key_heads(self) -> int:
        return self.inputs[0].width // self.key_size

    @property
    def value_size(self) -> int:
        return self.width // self.heads


class Parameter(NamedTuple):
    """A weight that a custom op gets as plain floats."""

    weight: Weight
    shape: tuple[int, ...]


@dataclass(eq=False, repr=False)
class Custom(Value):
    """A call of Python's. A cache stands for its keys and values, and a rotary for cos and sin."""

    name: str
    function: Callable[..., Any]
    arguments: tuple[Value | Parameter | Rotary, ...]
    library: Library = "numpy"
    state: tuple[int, ...] | None = None

    @property
    def is_per_sequence(self) -> bool:
        return self.state is not None or any(isinstance(each, KVCache) for each in self.inputs)


def recurrent_bytes(values: Iterable[Value]) -> int:
    """Of one sequence. They are on the device that has the layer, unlike a custom op's."""
    return 4 * sum(node.state_floats for node in values if isinstance(node, Recurrent))


def custom_state_bytes(graph: Graph) -> int:
    """Of one sequence."""
    states = (node.state for node in graph.nodes if isinstance(node, Custom))
    return 4 * sum(math.prod(state) for state in states if state is not None)


def state_bytes(graph: Graph) -> int:
    return custom_state_bytes(graph) + recurrent_bytes(graph.nodes)


def caches(graph: Graph) -> list[KVCache]:
    return [node for node in graph.nodes if isinstance(node, KVCache)]


def head(graph: Graph) -> str | None:
    """The matrix that makes the logits."""
    last = (node for node in reversed(graph.nodes) if node.layer == graph.layers)
    return next((node.weight.name for node in last if isinstance(node, Linear)), None)


def vocabulary_weights(graph: Graph) -> set[str]:
    """The token embedding and the output head, which suffer most from rounding."""
    embeddings = {node.weight.name for node in graph.nodes if isinstance(node, Embedding)}
    return embeddings | ({name} if (name := head(graph)) else set())


def steering_weights(graph: Graph) -> set[str]:
    """Small matrices whose rounding would mix experts wrongly, or pile up in a state."""
    scores = [node.inputs[1] for node in graph.nodes if isinstance(node, Experts)]
    gates = [x for node in graph.nodes if isinstance(node, DeltaRule) for x in node.inputs[3:]]
    gates += [node for node in graph.nodes if node.width == 1]
    return {each.weight.name for each in scores + gates if isinstance(each, Linear)}


def token_bytes(graph: Graph, sizes: Mapping[str, int]) -> int:
    """Of the matrices that decoding one token reads."""
    total = sum(sizes[node.weight.name] for node in graph.nodes if isinstance(node, Linear))
    for node in (each for each in graph.nodes if isinstance(each, Experts)):
        stacks = sum(sizes[each.name] for each in (node.gate, node.up, node.down))
        total += stacks // node.gate.shape[0] * node.chosen
    return total
