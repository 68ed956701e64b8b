"""Tokenizes a request's many texts on all cores."""

from collections.abc import Iterable, Iterator
from itertools import tee

from .tokenizer import QUICK_CHARACTERS, Tokenizer
from .truncation import leading_ids

# This bounds the memory, and the work that is wasted on a request that is then refused.
_BATCH_CHARACTERS = 4 * QUICK_CHARACTERS


def batched_ids(tokenizer: Tokenizer, texts: Iterable[str]) -> Iterator[list[int] | None]:
    """Yields each text's `encode_rendered` ids, or None if the caller should tokenize it alone.

    That is so for a long text, whose end may not be needed. It is also so for a few short ones,
    which are not worth starting threads or parsing the whole tokenizer.
    """
    for batch in _batches(texts):
        short = [each for each in batch if len(each) <= QUICK_CHARACTERS]
        is_worth_it = sum(map(len, short)) > QUICK_CHARACTERS
        ids = iter(tokenizer.encode_rendered_batch(short) if is_worth_it else ())
        for each in batch:
            yield next(ids, None) if len(each) <= QUICK_CHARACTERS else None


def leading_ids_of_each(
    tokenizer: Tokenizer, texts: Iterable[str], most: int
) -> Iterator[list[int]]:
    """Yields the `leading_ids` of each text, which must be valid Unicode."""
    own, batched = tee(texts)
    for text, ids in zip(own, batched_ids(tokenizer, batched), strict=True):
        yield ids or leading_ids(tokenizer.encode_rendered, text, most)


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    batch, size = list[str](), 0
    for each in texts:
        batch.append(each)
        if (size := size + len(each) + 1) >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch
