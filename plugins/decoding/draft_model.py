"""Loads the model or the MTP head of `--draft` in the background, in the memory that is left."""

import dataclasses
import logging
import math
import os
import re
import threading
import time
from collections.abc import Callable
from typing import Any, cast

from quickthaw import ApiError, QuickthawError, defaults
from quickthaw.artifact.finder import Permit
from quickthaw.artifact.manifest import Manifest
from quickthaw.config import LoadConfig
from quickthaw.contracts.backend import Backend, Demand, Placement
from quickthaw.contracts.step import PAGE_TOKENS, STEP_TOKENS, DeviceSampler, Packed, pages_for
from quickthaw.engine.runtime import ModelRuntime
from quickthaw.engine.tracing import main_task, trace_model
from quickthaw.graph import nodes
from quickthaw.graph.ir import Graph, Weight
from quickthaw.loading import Loader

from .draft_runner import MOST_ANSWERS, Drafter, DraftRunner
from .mtp import MTP, head_documents

_OVERHEAD = 16 << 20  # bytes of activations and Python's objects
_COMPARED_IDS = 1000
_MOST_DIFFERENT = 0.02  # of those, since the models of one family differ in some added tokens
_RETRY_SECONDS = 30  # between looks for a draft that a job is building
_PROBED_BYTES = 1 << 20  # of a matrix, which are all zeros only if it went straight to a GPU

_log = logging.getLogger("quickthaw")


class DraftModel:
    """Holds one model's draft model or MTP head. Until `runner` is set, it decodes without."""

    def __init__(
        self, target: ModelRuntime, wait: Callable[[float | None], bool], loader: Loader
    ) -> None:
        self._config, self._backend, self._model = loader.config, loader.backend(), loader.name
        self._name = os.fspath(self._config.draft)
        # A reference to the runtime would make a cycle, which keeps the weights until a collection.
        self._tokenizer, self._context = target.tokenizer, target.context
        self._documents, self._graph, self._tensors = target.documents, target.graph, target.tensors
        self.vocabulary, self._wait_for_target = target.vocabulary, wait
        self._is_on_gpu = isinstance(target.runner, DeviceSampler)
        self._thread, self._starting = threading.Thread(), threading.Lock()
        self._failure: QuickthawError | None = None
        self._retries_at = math.inf
        self.runner: Drafter | None = None
        self.permit: Callable[[str], None] = lambda _: None
        """Takes the finder's subject, and raises to forbid a build. A 503 means to try later."""
        tokens = 0 if self._is_on_gpu else target.pages * PAGE_TOKENS
        images = target.spare_bytes // 2 if target.vision_encoder else 0
        cache = tokens * _token_bytes(self._graph, self._backend)
        self.memory = target.spare_bytes - images - cache
        """The bytes of host memory that it may take, with its KV cache."""

    @property
    def has_started(self) -> bool:
        return self._thread.ident is not None

    def start(self) -> None:
        """Starts to load, unless that has begun."""
        with self._starting:
            if not self.has_started or time.time() >= self._retries_at:
                self._failure, self._retries_at = None, math.inf
                self._thread = threading.Thread(target=self._load, daemon=True)
                self._thread.start()

    def wait(self) -> None:
        self.start()
        self._thread.join()
        if self._failure:
            raise self._failure

    def fail(self, error: Exception) -> None:
        """Reports why it cannot be used, and frees it. Answers are the same without it."""
        self.runner = None
        self._failure = QuickthawError(f"the draft model {self._name} is not used: {error}")
        _log.warning("%s", str(self._failure))

    def loader(self, permit: Permit) -> Loader:
        """Returns a new loader of the draft, which asks `permit` before it builds."""
        if self._config.draft != MTP:
            return Loader(self._name, self._own_config(), permit)
        from .draft_loader import MtpLoader

        head_documents(self._documents)  # refuses an architecture without a head, before any build
        config = dataclasses.replace(self._own_config(), revision=self._config.revision)
        return MtpLoader(self._model, config, permit)

    def _load(self) -> None:
        try:
            loader: Loader = self.loader(lambda _: self.permit(loader.finder.subject))
            limited = _LimitedBackend(loader.backend(), self.memory, self._context, self._is_on_gpu)
            loader.backend = lambda: cast(Backend, limited)  # type: ignore[assignment]
            manifest = loader.finder.find()
            limited.spare_after(manifest.size)  # before the download takes that memory
            if MTP in manifest.recipe:
                self.runner = self._start_head(loader, manifest)
                return
            model = loader.start(manifest)
            model.wait()
            self._check(model.runtime)
            self.runner = DraftRunner(model.runtime, limited.state_slots)
        except Exception as error:
            if isinstance(error, ApiError) and error.status == 503:
                self._failure = QuickthawError(f"the draft model {self._name} is being built")
                self._retries_at = time.time() + _RETRY_SECONDS
                _log.info("%s", str(self._failure))
            else:
                self.fail(error)

    def _start_head(self, loader: Loader, manifest: Manifest) -> Drafter:
        """Starts a multi-token prediction head, on the target's own embedding and LM head."""
        from .draft_loader import restore_head
        from .mtp_runner import FinalNorm, MtpRunner

        self._wait_for_target(None)  # some of its embedding may still be on the way
        documents, own = restore_head(loader, manifest)
        graph = trace_model(documents, {*own, *self._tensors})[1]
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
        norms = FinalNorm(self._graph, self._tensors), FinalNorm(graph, weights)
        return MtpRunner(runner, pages, *norms)

    def _shared(self, weight: Weight) -> Packed:
        if self._graph.weights.get(name := weight.name) != weight:
            raise QuickthawError(f"it is the head of a model with another {name}; give this one's")
        if self._is_on_gpu and not self._tensors[name].data[:_PROBED_BYTES].any():
            raise QuickthawError(f"the host has no copy of {name}; unset QUICKTHAW_PINNED_RESTORE")
        return self._tensors[name]

    def _own_config(self) -> LoadConfig:
        """Returns the target's options, without those that describe only the target."""
        devices = dict.fromkeys(
            re.findall(r"cpu|cuda(?:[:\[]\d+]?)?", self._config.devices.lower())
        )
        return dataclasses.replace(
            self._config,
            backend=self._backend.name,
            devices=",".join(devices),
            draft="",
            context=None,
            kernels=None,
            pin=None,
            revision=None,
            overrides={},
            given_overrides=(),
        )

    def _check(self, draft: ModelRuntime) -> None:
        if main_task(draft.architecture) != defaults.GENERATE:
            raise QuickthawError("it does not generate text; choose a language model")
        own, target = cast(Any, draft.tokenizer), cast(Any, self._tokenizer)
        ids = range(0, size := max(own.size, target.size), -(-size // _COMPARED_IDS))
        different = [each for each in ids if own.token_of(each) != target.token_of(each)]
        if len(different) > _MOST_DIFFERENT * len(ids):
            first = different[0]
            raise QuickthawError(
                f"it has another vocabulary (token {first} is {own.token_of(first)!r:.40}, and the "
                f"model's is {target.token_of(first)!r:.40}); choose one with the same tokenizer"
            )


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
