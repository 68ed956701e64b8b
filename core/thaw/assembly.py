"""Makes a model of an artifact while its bytes arrive. Importing this is the slow part."""

import mmap
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from threading import Thread

import numpy as np

from .. import budget, nodes, registry, timeline, weights
from ..artifact.manifest import Manifest
from ..backend import Backend, Intake
from ..engine.generation import Engine
from ..engine.prompt import Prompter
from ..engine.scheduler import Scheduler
from ..kit import Kit
from ..model import Model
from ..step import PAGE_TOKENS, Packed
from . import image_folder
from .arrival import Arrival
from .download import Download
from .image import Bytes, Image


def assemble(
    manifest: Manifest,
    download: Download,
    draft: image_folder.Draft,
    backend: Backend,
    *,
    threads: int,
    context: int | None,
    kit: Kit,
    has_built: bool,
) -> Model:
    image = Image(manifest, backend)
    mapped = _local(image, draft)
    documents = download.documents() if mapped is None else image.documents(mapped)
    graph, context, pages, placement, embeds = budget.fit(
        documents,
        manifest.tensors,
        image.sizes,
        backend,
        context,
        kit.kernels_on(backend.name),
    )
    backend, intake = placement.backend, placement.backend.intake(graph, image.layouts)
    if placement.description:
        import logging

        logging.getLogger("quickthaw").warning(placement.description)
    if mapped is None:
        from .restore import Restore

        restore = Restore(image, documents, download, draft, intake)
        content, arrival = restore.content, restore.arrival
    else:
        download.close()
        draft.discard()
        content, arrival = mapped, Arrival()
        # Touch every page from another core, while this one parses the tokenizer.
        Thread(target=content[:: mmap.PAGESIZE].max, daemon=True).start()
    tensors = image.tensors(content)
    if intake:
        Thread(target=_copy, args=(intake, tensors, arrival), daemon=True).start()

    with timeline.span("tokenizer and template"):
        prompter = Prompter(documents)
        if not embeds:
            prompter.prepare()
    if not backend.reads_in_place:
        arrival.wait()
    runner = backend.start(graph, tensors, pages, threads)
    # One context's worth of finished prompts stays cached.
    policy = registry.page_policies[kit.page_policy](
        pages, PAGE_TOKENS, kept=-(-context // PAGE_TOKENS)
    )
    stages = partial(arrival.stages, graph)
    slots = placement.state_slots if nodes.state_bytes(graph) else 0
    scheduler = Scheduler(runner, policy, stages, partial(arrival.has_all_of, graph), slots)
    eyes = None
    if (tower := graph.tower) and (vision := weights.describe(documents)[0].vision(documents)):
        from ..engine.encoding import Encoder
        from ..engine.seeing import Eyes

        start = partial(
            backend.start, tower, {n: tensors[n] for n in tower.weights}, threads=threads
        )
        encoder = Encoder(tower, start, scheduler.alone)
        eyes = Eyes(vision, encoder, placement.spare // 2 // tower.row_bytes, arrival.wait)
    preprocessors = [registry.preprocessors[name](prompter.tokenizer) for name in kit.preprocessor]
    engine = Engine(
        *(scheduler, prompter, graph.vocabulary, context, manifest.key, kit, preprocessors, eyes),
        token_bytes=partial(nodes.token_bytes, graph, image.sizes),
        bandwidth=partial(backend.bandwidth, threads, placement.spare),
    )
    if embeds:
        from ..engine.embedding import Embedder

        weights_there = partial(arrival.wait_for, len(tensors))
        embedder = Embedder(engine, documents, graph, runner, pages, weights_there)
        engine = replace(engine, own_embedder=embedder)
    return Model(
        engine,
        digest=manifest.digest,
        cache="miss" if has_built else "store" if mapped is None else "local",
        wait=arrival.wait,
    )


def _copy(intake: Intake, tensors: Mapping[str, Packed], arrival: Arrival) -> None:
    with suppress(Exception):  # the first step meets the same failure, and has someone to tell
        for count, name in enumerate(tensors, 1):
            arrival.wait_for(count)
            intake.copy(name, tensors)


def _local(image: Image, draft: image_folder.Draft) -> Bytes | None:
    """The image on this machine, once any other process that is writing it has finished."""
    if not (mapped := image_folder.find(image.name, image.size)):
        draft.await_turn()
        mapped = image_folder.find(image.name, image.size)
    return np.frombuffer(mapped, np.uint8) if mapped else None
