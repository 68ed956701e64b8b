"""Refuses a draft that cannot serve its model, when either is loaded, built or baked."""

from collections.abc import Mapping
from typing import Any

from quickthaw import Architecture, QuickthawError, Store, defaults, registry
from quickthaw.artifact.manifest import Manifest
from quickthaw.engine.tracing import main_task, trace_model
from quickthaw.restore.download import Download

from .mtp import MTP, head_documents

_COMPARED_IDS = 1000
_MOST_DIFFERENT = 0.02  # of those, since the models of one family differ in some added tokens


def check_target(architecture: Architecture, documents: Mapping[str, str], draft: object) -> None:
    """Refuses a model that cannot use the `draft` setting, as far as the model alone shows."""
    if (task := main_task(architecture)) != defaults.GENERATE:
        raise QuickthawError(f"the model is made to {task}, not to generate; leave out --draft")
    if draft == MTP:
        head_documents(documents)


def check_draft(architecture: Architecture, tokenizer: Any, target: Any) -> None:
    """Refuses a draft model that cannot draft for the model whose tokenizer is `target`."""
    if main_task(architecture) != defaults.GENERATE:
        raise QuickthawError("it does not generate text; choose a language model")
    ids = range(0, size := max(tokenizer.size, target.size), -(-size // _COMPARED_IDS))
    different = [each for each in ids if tokenizer.token_of(each) != target.token_of(each)]
    if len(different) > _MOST_DIFFERENT * len(ids):
        first = different[0]
        raise QuickthawError(
            f"it has another vocabulary (token {first} is {tokenizer.token_of(first)!r:.40}, and "
            f"the model's is {target.token_of(first)!r:.40}); choose one with the same tokenizer"
        )


def check_stored(store: Store, model: Manifest, name: str, draft: Manifest) -> None:
    """Refuses a stored draft that `model` could not use. It reads no weights."""
    tokenizer_of = registry.engine_parts[defaults.TOKENIZER]
    target, own = (Download(store, each, weights=False).documents() for each in (model, draft))
    is_head = MTP in draft.recipe
    try:
        check_target(trace_model(target, model.tensors)[0], target, MTP if is_head else name)
        if not is_head:
            draft.check_plugins()
            check_draft(trace_model(own, draft.tensors)[0], tokenizer_of(own), tokenizer_of(target))
    except QuickthawError as error:
        raise QuickthawError(f"the draft model {name} cannot be used: {error}") from None
