"""How quickly some threads can read memory, which bounds decoding."""

import timeit

from . import _native
from .abi import LINE, READ_BYTES, Batch, Kind, Op
from .memory import Buffer

_FEWEST_PIECES, _MOST_PIECES = 40, 128  # more than a processor's caches hold


def measure(instruction_set: str, threads: int, spare: int) -> float | None:
    """Bytes a second, unless too little memory is spare to tell."""
    if (pieces := min(spare // 2 // READ_BYTES, _MOST_PIECES)) < _FEWEST_PIECES:
        return None
    engine = _native.start(instruction_set, threads)
    memory, scratch = Buffer(pieces * READ_BYTES), Buffer(threads * LINE)
    memory.bytes[:] = 1  # or all its pages would be the same one
    ops = (Op * 1)(Op(kind=Kind.READ, input=memory.address, width=pieces))
    batch = Batch(scratch=scratch.address, scratch_bytes=LINE)
    seconds = timeit.repeat(lambda: _native.run(engine, ops, 0, 1, batch), number=1, repeat=15)
    return len(memory.bytes) / min(seconds)  # others on the machine can only slow it
