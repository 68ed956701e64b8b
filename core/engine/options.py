"""The options of one generation: checked once, here, for every way in."""

import math
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple, TypedDict

from ..errors import InvalidRequest, QuickthawError

_MOST_STOPS = 64
_LONGEST_STOP = 1024


class Options(TypedDict, total=False):
    """None means the default, which comes from the model's generation_config.json."""

    max_tokens: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None


class _Range(NamedTuple):
    kind: type
    least: float
    most: float = math.inf

    def __contains__(self, value: Any) -> bool:
        is_number = isinstance(value, self.kind) and not isinstance(value, bool)
        return is_number and self.least <= value <= self.most

    def __str__(self) -> str:
        kind = "a whole number" if self.kind is Integral else "a number"
        if self.most == math.inf:
            return f"{kind} of at least {self.least}"
        return f"{kind} from {self.least} to {self.most}"


_RANGES = {
    "max_tokens": _Range(Integral, 1),
    "repetition_penalty": _Range(Real, 0.01, 100),
    "presence_penalty": _Range(Real, -2, 2),
    "frequency_penalty": _Range(Real, -2, 2),
    "temperature": _Range(Real, 0, 100),
    "top_k": _Range(Integral, -1),
    "top_p": _Range(Real, 0, 1),
    "min_p": _Range(Real, 0, 1),
    "seed": _Range(Integral, -(2**63), 2**64 - 1),
}
_FROM_MODEL = ("repetition_penalty", "temperature", "top_k", "top_p", "min_p")


class Settings(NamedTuple):
    max_tokens: int | None
    stop: Sequence[str]
    ignore_eos: bool
    sampling: Mapping[str, Any]  # the sampler's keyword arguments


def settle(options: Options, generation_config: Mapping[str, Any]) -> Settings:
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    if unknown := sorted(options.keys() - Options.__optional_keys__):
        known = ", ".join(Options.__annotations__)
        raise InvalidRequest(f"unknown option {unknown[0]!r}; use {known}")
    for name, allowed in _RANGES.items():
        if name in given and given[name] not in allowed:
            raise InvalidRequest(f"{name} must be {allowed}, not {given[name]!r:.40}; correct it")
    defaults = {
        name: generation_config[name]
        for name in _FROM_MODEL
        if generation_config.get(name) is not None and name not in given
    }
    for name, value in defaults.items():
        if value not in _RANGES[name]:
            raise QuickthawError(
                f"{name} in generation_config.json must be {_RANGES[name]}, not {value!r:.40}; "
                "correct it, or set your own"
            )
    if not generation_config.get("do_sample") and (
        "do_sample" in generation_config or "temperature" not in defaults
    ):
        # transformers would be greedy, but a caller who sets a filter expects it to matter.
        asks_to_sample = given.keys() & {"top_k", "top_p", "min_p"}
        defaults["temperature"] = 1.0 if asks_to_sample else 0.0
    return Settings(
        max_tokens=given.pop("max_tokens", None),
        stop=_stop_strings(given.pop("stop", ())),
        ignore_eos=bool(given.pop("ignore_eos", False)),
        sampling=defaults | given,
    )


def _stop_strings(stop: Any) -> list[str]:
    stops = [stop] if isinstance(stop, str) else stop
    if (
        not isinstance(stops, list | tuple)
        or len(stops) > _MOST_STOPS
        or not all(isinstance(each, str) and len(each) <= _LONGEST_STOP for each in stops)
    ):
        raise InvalidRequest(
            f"stop must be a string or up to {_MOST_STOPS} strings, "
            f"each of at most {_LONGEST_STOP} characters"
        )
    return [each for each in stops if each]
