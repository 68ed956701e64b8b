"""Gives a model a scheduler that starts sequences from its artifact's stored prefix."""

import logging
import math
from collections.abc import Callable, Generator
from functools import partial
from typing import Any

from quickthaw import PagePolicy, defaults, registry
from quickthaw.artifact import records
from quickthaw.artifact.manifest import Manifest
from quickthaw.config import LoadConfig
from quickthaw.contracts.step import PAGE_TOKENS, Runner
from quickthaw.engine.batch import ScheduledSequence
from quickthaw.engine.scheduler import Scheduler
from quickthaw.graph import nodes
from quickthaw.graph.ir import Graph, Value
from quickthaw.restore.budget import Fit
from quickthaw.restore.download import Download
from quickthaw.restore.packed_model import Bytes
from quickthaw.restore.progress import RestoreProgress

from .description import FIELD, VERSION, Description, PrefixRunner
from .pages import PrefixPages
from .reader import Reader
from .restore import PrefixRestore

_PRODUCTS_A_SECOND = 80e9  # the multiply-adds of a prefill on one core, as docs/speed.md measures


class _PrefixScheduler(Scheduler):
    """Lets a sequence wait for the prefix before it joins the batch, so that it delays no other."""

    def __init__(self, restore: PrefixRestore, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._restore = restore

    def run(self, *sequences: ScheduledSequence) -> Generator[int, None, None]:
        for sequence in sequences:
            if wanted := self._restore.pages_to_await(sequence):
                with self.alone():  # a finished sequence keeps its pages until the next step
                    self._evict_finished()
                self._restore.wait_for(wanted, sequence)
        yield from super().run(*sequences)


def load(
    manifest: Manifest,
    config: LoadConfig,
    fit: Fit,
    runner: Runner,
    policy: PagePolicy,
    download: Download,
    progress: RestoreProgress,
) -> tuple[Scheduler, Callable[[float | None], bool]] | None:
    """Returns the scheduler, and a function that waits for the weights and the prefix.

    If the prefix does not fit this process, it says why and returns None.
    """
    if obstacle := _obstacle(manifest.recipe[FIELD], fit, runner):
        logging.getLogger("quickthaw").warning("the stored prefix is not used, since %s", obstacle)
        return None
    assert isinstance(runner, PrefixRunner)
    stored, graph = records.known(Description, manifest.recipe[FIELD]), fit.graph
    pages = PrefixPages(policy, stored.tokens, is_divisible=not stored.state_bytes)
    slot = fit.placement.state_slots - 1  # the state cache gets those before it
    make_states = registry.engine_parts[defaults.STATE_CACHE]
    states = make_states(slot, pages) if stored.state_bytes else None

    def keep_state(content: Bytes) -> None:
        assert states
        runner.state(slot)[:] = content
        states.share(slot, stored.tokens)

    open_at = partial(Reader, manifest, stored.file, config, fit.placement.backend)
    seconds = PAGE_TOKENS * _products(graph, len(stored.tokens)) / _PRODUCTS_A_SECOND
    weights = download, progress
    restore = PrefixRestore(
        stored, runner, pages, keep_state, open_at, weights, seconds / config.threads
    )
    stages, is_whole = partial(progress.stages, graph), partial(progress.has_all_of, graph)
    return _PrefixScheduler(restore, runner, pages, stages, is_whole, states), restore.wait


def _obstacle(fields: dict[str, Any], fit: Fit, runner: Runner) -> str | None:
    """Returns why the stored bytes are not those that this runner would compute, and the remedy."""
    if fields["version"] != VERSION:
        return f"it has format version {fields['version']}; upgrade quickthaw"
    if not isinstance(runner, PrefixRunner):
        return f"only the cpu backend can use it, and this is {fit.placement.backend.name}"
    stored = records.known(Description, fields)
    if stored.kv_type != runner.kv_type:
        return (
            f"its KV cache is {stored.kv_type}, and this one is {runner.kv_type}; change "
            f'--kv-type, or put "kv_type": "{runner.kv_type}" in the file of --prefix'
        )
    if stored != Description.of(stored.file, stored.tokens, fit.graph, runner):
        return (
            "it was computed by another release, or with other kernels; leave out any --use "
            "kernel and QUICKTHAW_CPU, or run `quickthaw build --force` with this release"
        )
    if len(stored.tokens) >= fit.context:
        return f"its {len(stored.tokens):,} tokens fill the context; raise --context or the memory"
    if stored.state_bytes and fit.placement.state_slots < 2:
        return "its recurrent state does not fit; give the process more memory"
    return None


def _products(graph: Graph, tokens: int) -> float:
    """Estimates the multiply-adds that each token of a prompt takes."""

    def of(node: Value) -> float:
        match node:
            case nodes.Linear() | nodes.HeadLinear():
                return math.prod(node.weight.shape)
            case nodes.Experts():
                return len(node.matrices) * node.chosen * math.prod(node.up.shape[1:])
            case nodes.Attention():  # its two products are in floats, and so count twice
                return 4 * node.width * min(tokens / 2, node.window or tokens)
        return 0

    return sum(of(node) for node in graph.nodes if node.layer < graph.layers)
