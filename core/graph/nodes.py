"""Defines the graph nodes that `ops` records and the backends run. They are private.

A new node needs only a `definition` method in numpy, as `Weighted` has. Each backend runs that
until it has a kernel for the node. `kernels/host_ops.py` lists the method's arguments.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from .ir import Given, Graph, Library, Value, Weight

MOST_EXPERTS, MOST_CHOSEN, MOST_TAPS = 1024, 32, 16
ACTIVATIONS = "silu", "gelu", "gelu_tanh", "relu", "relu2"  # a matmul can apply these


@dataclass(frozen=True)
class Rotary:
    """Configures RoPE. A head's dimension i pairs with i + len(frequencies); later ones stay."""

    frequencies: tuple[float, ...]  # radians per position
    amplitude: float = 1.0  # multiplies the cosines and sines
    axes: tuple[int, ...] = ()  # the position axis of each frequency (M-RoPE); by default 0
    interleaved: bool = False  # whether dimension 2i pairs with 2i + 1 instead, as in GPT-J


class Routing(NamedTuple):
    """Says how a router's scores become the experts' weights, and from which groups it chooses."""

    scoring: Literal["softmax", "sigmoid", "identity"] = "softmax"
    factor: float = 1.0  # multiplies the weights, after any normalizing
    groups: int = 1  # equal runs of neighbouring experts
    chosen_groups: int = 1
    group_best: Literal[1, 2] = 2  # a group ranks by the sum of this many of its best experts
    epsilon: float = 1e-20  # is added to the sum that normalizes the weights


class ClampedSwiglu(NamedTuple):
    """Computes g * sigmoid(alpha * g) * (u + shift), with g at most `limit` and u within ±limit."""

    limit: float
    alpha: float = 1.0
    shift: float = 0.0


@dataclass(eq=False, repr=False)
class Embedding(Value):
    weight: Weight
    by_position: bool = False  # whether the row is chosen by position, and not by token id


@dataclass(eq=False, repr=False)
class TokenTypes(Value):
    """Adds the embedding of each token's type. A model with one type gives it to every token."""

    weight: Weight

    def definition(self, x: Any, types: Any, *, weight: Any) -> Any:
        return x + weight.take(types[:, 0].astype(int), axis=0, mode="clip")


@dataclass(eq=False, repr=False)
class Linear(Value):
    weight: Weight
    bias: Weight | None


@dataclass(eq=False, repr=False)
class HeadLinear(Value):
    weight: Weight  # [heads, outputs, inputs]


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


class Merge(Given):
    """Concatenates several consecutive rows of its input into each row."""


@dataclass(eq=False, repr=False)
class Unary(Value):
    kind: str  # the name of the elementwise function in `ops`
    bounds: tuple[float, float] | None = None  # of "clamp"


@dataclass(eq=False, repr=False)
class Weighted(Value):
    """Multiplies each row by a vector that repeats along the row, or adds that vector."""

    weight: Weight
    adds: bool = False

    def definition(self, x: Any, *, weight: Any) -> Any:
        runs = x.reshape(-1, len(weight))
        return (runs + weight if self.adds else runs * weight).reshape(x.shape)


@dataclass(eq=False, repr=False)
class Slice(Value):
    """Selects columns: column i is the input's column start + i // run * period + i % run."""

    start: int
    run: int
    period: int


class Join(Value):
    """Concatenates the rows of its inputs."""


@dataclass(eq=False, repr=False)
class Gather(Value):
    """Permutes columns: column i is the input's column order[i]."""

    order: Weight


@dataclass(eq=False, repr=False)
class Rope(Value):
    rotary: Rotary
    head_size: int


@dataclass(eq=False, repr=False)
class KVCache(Value):
    """Appends its two inputs, keys and values, to their sequences' pages of the KV cache."""

    heads: int
    head_size: int
    segments: int = 0  # in an encoder, the index of the `Patches.segments` that splits the rows
    allows_int8: bool = False
    per_token = False

    @property
    def value_size(self) -> int:
        return self.inputs[1].width // self.heads

    @property
    def token_items(self) -> int:
        return self.width + self.inputs[1].width


@dataclass(eq=False, repr=False)
class Attention(Value):
    """Computes `ops.attention` from queries, the cache, and any latent queries."""

    cache: KVCache
    scale: float
    causal: bool
    window: int | None
    bias: Weight | None = None  # [heads, 2 * reach + 1] as a vector; see `ops.self_attention`
    reach: int = 0
    softcap: float | None = None
    sinks: Weight | None = None
    slopes: tuple[float, ...] = ()  # of ALiBi
    image_mask: str | None = None

    @property
    def heads(self) -> int:
        return self.width // self.cache.value_size


@dataclass(eq=False, repr=False)
class CrossAttention(Value):
    """Attends to an encoder's `length` rows, whose keys and values are in `Span.encoder_pages`."""

    cache: KVCache
    keys: Weight
    values: Weight
    value_bias: Weight
    length: int
    encoder_tokens: int  # that length in whole pages


@dataclass(eq=False, repr=False)
class Experts(Value):
    """Runs a mixture of experts on its inputs: rows, and router scores. A tie picks the first."""

    gate: Weight | None  # [experts, outputs, inputs], as are the next two
    up: Weight
    down: Weight
    activation: str | ClampedSwiglu
    chosen: int
    normalizes: bool  # whether the chosen experts' weights sum to 1
    scales: Weight | None  # a factor for each expert's result
    routing: Routing
    correction: Weight | None = None  # is added to the weights, only to choose the experts
    gate_bias: Weight | None = None  # [experts, outputs] as a vector, as are the next two
    up_bias: Weight | None = None
    down_bias: Weight | None = None

    @property
    def matrices(self) -> list[Weight]:
        return [each for each in (self.gate, self.up, self.down) if each]


@dataclass(eq=False, repr=False)
class Recurrent(Value):
    """Keeps float32 state for each sequence, in the slot that `Span.slot` names."""

    state_floats: int


@dataclass(eq=False, repr=False)
class Convolution(Recurrent):
    weight: Weight  # [width, taps] as a vector; the last tap is the token's own
    taps: int
    bias: Weight | None = None


@dataclass(eq=False, repr=False)
class DeltaRule(Recurrent):
    """Computes `ops.delta_rule` from queries, keys, values, time steps and strengths."""

    log_rates: Weight
    step_bias: Weight
    heads: int
    key_heads: int
    key_size: int
    value_size: int


@dataclass(eq=False, repr=False)
class SelectiveScan(Recurrent):
    log_rates: Weight
    step_bias: Weight
    skips: Weight
    heads: int
    groups: int
    state_size: int
    limits: tuple[float, float]


class Parameter(NamedTuple):
    """Names a weight that a custom op receives as a float32 array."""

    weight: Weight
    shape: tuple[int, ...]


@dataclass(eq=False, repr=False)
class Custom(Value):
    """Calls a Python function. A cache is passed as keys and values, a rotary as cos and sin."""

    name: str
    function: Callable[..., Any]
    arguments: tuple[Value | Parameter | Rotary, ...]
    library: Library = "numpy"
    state: tuple[int, ...] | None = None


def keeps_state(node: Value) -> bool:
    return isinstance(node, Recurrent) or (isinstance(node, Custom) and node.state is not None)


def caches(graph: Graph) -> list[KVCache]:
    return [node for node in graph.nodes if isinstance(node, KVCache)]
