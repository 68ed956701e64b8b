"""Adds up the tokens of a batch's lines, whichever API's shape their replies have."""

from contextlib import suppress
from dataclasses import dataclass

import msgspec

from ..job import Json


class _Details(msgspec.Struct, frozen=True):
    cached_tokens: int = 0
    reasoning_tokens: int = 0


class _Counts(msgspec.Struct, frozen=True):
    """Has the names of chat completions, of Responses and of Anthropic. A reply has one API's."""

    prompt_tokens: int = 0
    input_tokens: int = 0
    cache_read_input_tokens: int = 0  # which Anthropic leaves out of `input_tokens`
    completion_tokens: int = 0
    output_tokens: int = 0
    prompt_tokens_details: _Details = _Details()
    input_tokens_details: _Details = _Details()
    output_tokens_details: _Details = _Details()


class _Body(msgspec.Struct):
    usage: _Counts = _Counts()


class _Response(msgspec.Struct):
    body: _Body


@dataclass
class Usage:
    """Holds the sums so far."""

    input: int = 0
    cached: int = 0
    output: int = 0
    reasoning: int = 0

    def add(self, response: bytes) -> None:
        """Counts a line's `response`, unless its body is a text or has another shape."""
        with suppress(msgspec.DecodeError):
            own = msgspec.json.decode(response, type=_Response).body.usage
            details = own.prompt_tokens_details, own.input_tokens_details
            self.input += own.prompt_tokens + own.input_tokens + own.cache_read_input_tokens
            self.cached += own.cache_read_input_tokens + sum(each.cached_tokens for each in details)
            self.output += own.completion_tokens + own.output_tokens
            self.reasoning += own.output_tokens_details.reasoning_tokens

    def view(self) -> Json:
        """Returns the `usage` of OpenAI's batch object."""
        return {
            "input_tokens": self.input,
            "input_tokens_details": {"cached_tokens": self.cached},
            "output_tokens": self.output,
            "output_tokens_details": {"reasoning_tokens": self.reasoning},
            "total_tokens": self.input + self.output,
        }
