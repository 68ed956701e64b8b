"""Loads the model or the MTP head of `--draft` in the background, in the memory that is left."""

import dataclasses
import logging
import math
import os
import threading
import time
from collections.abc import Callable
from typing import Any, cast

from quickthaw import ApiError, InvalidRequest, QuickthawError, Unavailable
from quickthaw.artifact.manifest import Manifest
from quickthaw.contracts.backend import Backend, Demand, Placement
from quickthaw.contracts.step import PAGE_TOKENS, STEP_TOKENS, DeviceSampler, Packed, pages_for
from quickthaw.engine.runtime import ModelRuntime
from quickthaw.engine.tracing import trace_model
from quickthaw.graph import nodes
from quickthaw.graph.ir import Graph, Weight
from quickthaw.loading import Loader

from .draft_checks import check_draft, check_target
from .draft_runner import MOST_ANSWERS, Drafter, DraftRunner
from .mtp import MTP

_OVERHEAD = 16 << 20  # bytes of activations and Python's objects
_RETRY_SECONDS = 30  # between attempts, while a job builds the draft or the store is down
_PROBED_BYTES = 1 << 20  # of a matrix, which are all zeros only if it went straight to a GPU

_log = logging.getLogger("quickthaw")


class DraftModel:
    """Holds one model's draft model or MTP head. Until `runner` is set, it decodes without.

    `target` and `wait` are weak proxies, so that a long build does not keep a dropped model.
    """

    def __init__(
        self, target: ModelRuntime, wait: Callable[[float | None], bool], loader: Loader
    ) -> None:
        if not isinstance(draft := loader.config.draft, str | os.PathLike):
            raise InvalidRequest(
                f'draft must be a model\'s name, path or key, or "mtp", not {type(draft).__name__}'
            )
        self._target, self._wait_for_target, self._model = target, wait, loader.name
        self._config = dataclasses.replace(loader.config, backend=loader.backend().name)
        self.vocabulary, self._context = target.vocabulary, target.context
        self._is_on_gpu = isinstance(target.runner, DeviceSampler)
        self._thread, self._starting = threading.Thread(), threading.Lock()
        self._failure = ""  # and no exception, whose traceback would keep the model
        self._retries_at = math.inf
        self.runner: Drafter | None = None
        self.permit: Callable[[str], None] = lambda _: None
        """Takes the finder's subject, and raises to forbid a build. A 503 means to try later."""
        tokens = 0 if self._is_on_gpu else target.pages * PAGE_TOKENS
        images = target.spare_bytes // 2 if target.vision_encoder else 0
        cache = tokens * _token_bytes(target.graph, loader.backend())
        self.memory = target.spare_bytes - images - cache
        """The bytes of host memory that it may take, with its KV cache."""
        try:
            check_target(target.architecture, target.documents, draft)
        except QuickthawError as error:
            self.fail(error)

    @property
    def has_started(self) -> bool:
        return self._thread.ident is not None

    def start(self) -> threading.Thread:
        """Starts to load, unless that has begun or is futile, and returns the loading thread."""
        with self._starting:
            if not (self.has_started or self._failure) or time.time() >= self._retries_at:
                self._failure, self._retries_at = "", math.inf
                self._thread = threading.Thread(target=self._load, daemon=True)
                self._thread.start()
            return self._thread

    def wait(self) -> None:
        if (thread := self.start()).ident is not None:
            thread.join()
        if self._failure:
            raise QuickthawError(self._failure)

    def fail(self, error: Exception) -> None:
        """Reports why it cannot be used, and frees it. Answers are the same without it."""
        self.runner = None
        self._report(logging.WARNING, f"is not used: {error}")

    def _report(self, level: int, fault: str) -> None:
        self._failure = f"the draft model {os.fspath(self._config.draft)} {fault}"
        _log.log(level, "%s", self._failure, extra={"is_about_draft": True})

    def _load(self) -> None:
        try:
            self.runner = self._new_runner()
        except ReferenceError:
            pass  # the target has been dropped
        except Exception as error:
            if isinstance(error, ApiError) and error.status == 503:
                self._report(logging.INFO, "is being built")
            elif isinstance(error, Unavailable):
                self._report(logging.WARNING, f"is not used yet: {error}")
            else:
                return self.fail(error)
            self._retries_at = time.time() + _RETRY_SECONDS

    def _new_runner(self) -> Drafter:
        from .draft_loader import draft_loader

        permit = self.permit  # a loader has cycles, so it must not refer to `self`
        loader: Loader = draft_loader(
            self._model, self._config, lambda _: permit(loader.finder.subject)
        )
        limited = _LimitedBackend(loader.backend(), self.memory, self._context, self._is_on_gpu)
        loader.backend = lambda: cast(Backend, limited)  # type: ignore[assignment]
        manifest = loader.finder.find()
        limited.spare_after(manifest.size)  # before the download takes that memory
        if MTP in manifest.recipe:
            return self._start_head(loader, manifest)
        tokenizer = self._target.tokenizer  # which raises before the download, if it has gone
        model = loader.start(manifest)
        model.wait()
        check_draft(model.runtime.architecture, model.runtime.tokenizer, tokenizer)
        return DraftRunner(model.runtime, limited.state_slots)

    def _start_head(self, loader: Loader, manifest: Manifest) -> Drafter:
        """Starts a multi-token prediction head, on the target's own embedding and LM head."""
        from .draft_loader import restore_head
        from .mtp_runner import FinalNorm, MtpRunner

        self._wait_for_target(None)  # some of its embedding may still be on the way
        documents, own = restore_head(loader, manifest)
        graph = trace_model(documents, {*own, *self._target.tensors})[1]
        weights = {name: own.get(name) or self._shared(w) for name, w in graph.weights.items()}
        # A GPU gets another copy of the shared weights, and the host does not.
        sizes = {n: w.data.size if n in own or self._is_on_gpu else 0 for n, w in weights.items()}
        least = STEP_TOKENS + PAGE_TOKENS  # a step's rows, and a draft
        placement = loader.backend().place(Demand(graph, sizes, least, max(least, self._context)))
        layouts = {name: each.layout for name, each in weights.items()}
        if intake := placement.backend.intake(graph, layouts):
            for name in weights:  # or the first draft would hold up a step
                intake.copy(name, weights)
        pages = pages_for(placement.tokens)
        runner = placement.backend.start(graph, weights, pages, self._config.threads)
        norms = FinalNorm(self._target.graph, self._target.tensors), FinalNorm(graph, weights)
        return MtpRunner(runner, pages, *norms)

    def _shared(self, weight: Weight) -> Packed:
        if self._target.graph.weights.get(name := weight.name) != weight:
            raise QuickthawError(f"it is the head of a model with another {name}; give this one's")
        shared = self._target.tensors[name]
        if self._is_on_gpu and not shared.data[:_PROBED_BYTES].any():
            raise QuickthawError(f"the host has no copy of {name}; unset QUICKTHAW_PINNED_RESTORE")
        return shared


class _LimitedBackend:
    """Wraps a backend, which would otherwise count on all of the machine's memory."""

    def __init__(self, backend: Backend, memory: int, context: int, is_on_gpu: bool) -> None:
        self._backend, self._memory = backend, memory
        self._context, self._is_on_gpu = context, is_on_gpu
        self.state_slots = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def spare_after(self, size: int) -> int:
        """Returns the memory that `size` bytes leave, or refuses them. A GPU counts its own."""
        needed = _OVERHEAD + (0 if self._is_on_gpu else size)
        if needed > (left := max(0, self._memory)):
            raise QuickthawError(
                f"it needs {-(-needed >> 20):,} MB of memory, and {left >> 20:,} MB "
                "are left for it; choose a smaller --draft or --context, or add memory"
            )
        return left - needed

    def place(self, demand: Demand) -> Placement:
        placement, graph = self._backend.place(demand), demand.graph
        self.state_slots = min(placement.state_slots, MOST_ANSWERS + 1)
        state = 4 * sum(n.state_floats for n in graph.nodes if isinstance(n, nodes.Recurrent))
        token = _token_bytes(graph, self._backend)
        fixed = sum(demand.sizes.values()) + self.state_slots * state
        spare = self.spare_after(fixed + demand.least * token)
        fitting = placement.tokens if self._is_on_gpu else demand.least + spare // max(1, token)
        return placement._replace(tokens=min(placement.tokens, fitting, 4 * self._context))


def _token_bytes(graph: Graph, backend: Backend) -> int:
    return round(backend.kv_item_bytes * sum(each.token_items for each in nodes.caches(graph)))
