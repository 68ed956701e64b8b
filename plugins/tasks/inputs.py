"""Validates and tokenizes the list of inputs that embedding, reranking and classifying take."""

from collections.abc import Collection, Iterator, Mapping, Set
from concurrent.futures import CancelledError
from typing import Any, TypeGuard

from quickthaw import InvalidRequest, TaskContext, TokenInputs

from .tokenization.control_tokens import check_unicode


def is_list(given: object) -> TypeGuard[Collection[Any]]:
    """Says whether `given` is an ordered collection, such as a list or a numpy array."""
    others = (str, bytes, bytearray, Mapping, Set)
    is_collection = isinstance(given, Collection) and not isinstance(given, others)
    return is_collection and bool(getattr(given, "ndim", 1))


def plain_text(given: object, name: str) -> str:
    """Returns a text, or refuses anything else."""
    if not isinstance(given, str):
        raise InvalidRequest(f"{name} must be text, not {given!r:.40}; correct it")
    try:
        check_unicode(given)
    except InvalidRequest as error:
        raise InvalidRequest(f"{name}: {error}") from None
    return given


def plain_texts(given: object, name: str) -> list[str]:
    """Returns a list of texts, or refuses anything else. `name` is what one of them is called."""
    if not is_list(given):
        raise InvalidRequest(f"the {name}s must be a list of texts; give one")
    return [plain_text(each, f"{name} {index}") for index, each in enumerate(given)]


def collect(
    tokenized: Iterator[TokenInputs], name: str, most_tokens: int | None, context: TaskContext
) -> list[TokenInputs]:
    """Takes inputs as they are tokenized, and counts their tokens. An error names its input."""
    sequences: list[TokenInputs] = []
    while not (context.cancelled and context.cancelled.is_set()):
        try:
            if (sequence := next(tokenized, None)) is None:
                return sequences
            if not sequence.tokens:
                raise InvalidRequest("it is empty, or gives no tokens; give it some text")
        except InvalidRequest as error:
            raise type(error)(f"{name} {len(sequences)}: {error}") from None
        sequences.append(sequence)
        context.prompt_tokens += len(sequence.tokens)
        if most_tokens and context.prompt_tokens > most_tokens:
            raise InvalidRequest(f"the {name}s have over {most_tokens:,} tokens; send fewer texts")
    raise CancelledError
