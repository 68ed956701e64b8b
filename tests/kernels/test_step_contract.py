"""Every backend keeps the same contract, and agrees with the reference."""

import dataclasses
from functools import cache, partial

import numpy as np
import pytest

from quickthaw.contracts.step import Embeddings
from support import error
from support.graphs import EveryOp, start, step, whole

TOKENS = np.random.default_rng(1).integers(0, 40, 200)
F16_CACHE = 2e-3

each_backend = pytest.mark.parametrize("backend", ["torch", "cpu", "triton"])
EveryOp = partial(EveryOp, query_heads=2)  # the interpreter takes its time over each head
RAGGED = [
    step((TOKENS[:90], 0, [7, 3, 5]), (TOKENS[90:91], 0, [1]), (TOKENS[91:131], 0, [0, 15])),
    step((TOKENS[131:132], 40, [0, 15]), (TOKENS[132:150], 90, [7, 3, 5, 2])),
]


@cache
def ragged_reference(architecture):
    return list(map(start("torch", architecture)[0].run, RAGGED))


@pytest.mark.native
@pytest.mark.parametrize(
    "architecture",
    [EveryOp(query_heads=32), EveryOp(50, (6, 80), query_heads=32), EveryOp(causal=False)],
    ids=["plain", "odd sizes", "segments"],
)
def test_cpu_agrees_with_the_reference_on_a_ragged_batch(instruction_set, architecture):
    cpu, _ = start("cpu", architecture)
    for each, expected in zip(RAGGED, ragged_reference(architecture), strict=True):
        assert error(cpu.run(each), expected) < F16_CACHE


@each_backend
def test_sequences_in_a_batch_do_not_see_each_other(backend):
    runner, _ = start(backend, EveryOp(causal=False))
    together = runner.run(step((TOKENS[:20], 0, [4]), (TOKENS[20:60], 0, [2, 1])))
    assert error(together[20:], runner.run(step(whole(TOKENS[20:60])))) < 1e-5


@each_backend
@pytest.mark.parametrize("causal", [True, False])
def test_only_a_segment_mask_lets_a_token_see_later_ones(backend, causal):
    runner, _ = start(backend, EveryOp(causal=causal))
    one, other = (runner.run(step(whole([1, 2, last])))[0] for last in (3, 4))
    assert (error(one, other) < 1e-6) == causal


@each_backend
def test_layers_run_in_any_ranges(backend):
    runner, _ = start(backend, EveryOp())
    expected = runner.run(step(whole(TOKENS[:40])))
    hidden = None
    for layers in (range(0, 1), range(1, 2), range(2, 3)):
        hidden = runner.run(step((TOKENS[:40], 0, [8, 9]), layers=layers, embeddings=hidden))
    np.testing.assert_array_equal(hidden, expected)


@each_backend
def test_embeddings_replace_some_tokens(backend):
    runner, weights = start(backend, EveryOp())
    given = Embeddings(np.array([1, 3], np.int32), weights["table.weight"][[20, 30]])
    replaced = dataclasses.replace(step(whole([5, 0, 6, 0])), embeddings=given)
    np.testing.assert_array_equal(runner.run(replaced), runner.run(step(whole([5, 20, 6, 30]))))


@each_backend
@pytest.mark.parametrize("rows", [[], [8], [7, 0, 3]])
def test_only_the_chosen_rows_come_back(backend, rows):
    runner, _ = start(backend, EveryOp())
    every = step(whole(TOKENS[:9]))
    chosen = runner.run(dataclasses.replace(every, rows=np.array(rows, np.int32)))
    np.testing.assert_allclose(chosen, runner.run(every)[rows], atol=1e-5)


@each_backend
@pytest.mark.parametrize("rows", [[], [8]])
def test_a_step_gives_every_tokens_hidden_states_on_request(backend, rows):
    (runner, _), outputs = start(backend, EveryOp()), []
    every = step(whole(TOKENS[:9]))
    expected = runner.run(every)
    asking = dataclasses.replace(every, rows=np.array(rows, np.int32), hidden_states=outputs)
    np.testing.assert_allclose(runner.run(asking), expected[rows], atol=1e-5)
    runner.run(step(whole(TOKENS[9:18])))  # which must not overwrite them
    (hidden,) = outputs
    only_the_head = step(whole(TOKENS[:9]), layers=range(3, 3), embeddings=hidden)
    np.testing.assert_allclose(runner.run(only_the_head), expected, atol=1e-5)


@each_backend
def test_each_frequency_follows_its_own_axis(backend):
    plain, _ = start(backend, EveryOp())
    three_axes, _ = start(backend, EveryOp(axes=(2, 0, 2)))
    counting, noise = np.arange(9), TOKENS[:9]
    expected = plain.run(step(whole(noise)))
    unused_axis = three_axes.run(step(whole(noise), positions=[counting, noise, counting]))
    used_axis = three_axes.run(step(whole(noise), positions=[counting, counting, noise]))
    assert error(unused_axis, expected) == 0
    assert error(three_axes.run(step(whole(noise))), expected) == 0
    assert error(used_axis, expected) > 0.01


@each_backend
@pytest.mark.parametrize(
    "bad",
    [
        step(([40], 0, [0])),
        step(([-1], 0, [0])),
        step(([1], 0, [16])),
        step(([1], 32, [0])),
        step(whole([1] * 257)),
        step(whole([1]), layers=range(1, 3)),
        step(whole([1]), layers=range(4)),
    ],
)
def test_a_step_that_points_outside_is_refused(backend, bad):
    with pytest.raises(ValueError, match="does not fit"):
        start(backend, EveryOp())[0].run(bad)
