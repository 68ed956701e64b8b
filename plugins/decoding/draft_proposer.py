"""Proposes draft tokens for speculative decoding with a draft model or an MTP head."""

from collections.abc import Sequence

import numpy as np

from quickthaw import Sampler

from .draft_model import DraftModel
from .draft_runner import Drafter, DraftSequence
from .sampler import Floats, StandardSampler

# A step has room for 11 draft tokens for a lone answer, 5 for each of two, and 3 for each of three.
_ROOM_ALONE, _LEAST_ROOM = 8, 4
_CHEAP_TOKENS = 2  # these add almost nothing to the step of a lone answer
# The least chance that a draft is accepted up to its end, for its last token to be verified,
_CHANCE_TO_KEEP = 0.6
# and for the draft model to run again, if the next token is cheap and if it is not.
_CHANCE_TO_ADD_CHEAP, _CHANCE_TO_ADD = 0.3, 0.75
_DECAY = 0.95  # of the averages, for each token
_MISSES_TO_PAUSE, _LONGEST_PAUSE = 8, 64


class DraftProposer:
    """Drafts the tokens of one answer, for as long as they are likely to be accepted.

    A token's chance is the draft model's probability, scaled by how well that has predicted
    acceptance so far. After many rejections in a row, drafting pauses for ever longer.
    """

    def __init__(
        self, model: DraftModel, sampler: Sampler, cache_salt: str, is_recurrent: bool
    ) -> None:
        self._model, self._sequence = model, DraftSequence(cache_salt)
        # A plugin's sampler does not say what it will choose, so the likeliest token is drafted.
        greedy = StandardSampler((), model.vocabulary, temperature=0)
        self._sampler = sampler if isinstance(sampler, StandardSampler) else greedy
        self._is_recurrent = is_recurrent  # the target repeats the step of a rejected draft
        self._guesses: list[tuple[int, float]] = []  # the latest tokens, with their probabilities
        self._first_length = self._guessed_at = self._resumes_at = self._misses = 0
        self._accepted = self._expected = 4.0  # at first, the probabilities are taken as they are

    def __call__(self, tokens: Sequence[int], most: int) -> list[int]:
        if not (runner := self._model.runner):
            self._first_length = self._first_length or len(tokens)
            if len(tokens) > self._first_length:  # the first call may precede the first token
                self._model.start()
            return []
        self._learn(tokens)
        if most < _LEAST_ROOM or len(tokens) < self._resumes_at:
            return []
        try:
            return self._draft(runner, tokens, most)
        except Exception as error:
            self._model.fail(error)
            return []

    def _draft(self, runner: Drafter, tokens: Sequence[int], most: int) -> list[int]:
        cheap = _CHEAP_TOKENS if most >= _ROOM_ALONE and not self._is_recurrent else 0
        self._guessed_at, draft, chance = len(tokens), list[int](), 1.0
        logits = runner.follow(self._sequence, tokens, most)
        while logits is not None:
            token, probability = self._sampler.guess(self._as_target(logits), len(draft))
            self._guesses.append((token, probability))
            chance *= min(1, probability * self._accepted / self._expected)
            if len(draft) >= cheap and chance < _CHANCE_TO_KEEP:
                break
            draft.append(token)
            least = _CHANCE_TO_ADD_CHEAP if len(draft) < cheap else _CHANCE_TO_ADD
            if len(draft) == most or chance < least:
                break
            logits = runner.extend(self._sequence, token)
        return draft

    def _as_target(self, logits: Floats) -> Floats:
        """Returns a draft model's logits at the width of the target's, which may be padded more."""
        if not np.isfinite(logits).all():
            raise OverflowError("its logits are NaN or infinite; choose another")
        lacking = self._model.vocabulary - len(logits)
        return np.pad(logits, (0, lacking), constant_values=-np.inf) if lacking > 0 else logits

    def _learn(self, tokens: Sequence[int]) -> None:
        """Compares the latest guesses with the tokens that were chosen."""
        guesses, self._guesses = self._guesses, []
        for (guess, probability), token in zip(guesses, tokens[self._guessed_at :], strict=False):
            self._accepted = self._accepted * _DECAY + (guess == token)
            self._expected = self._expected * _DECAY + probability
            if guess != token:
                self._misses += 1
                if (excess := self._misses - _MISSES_TO_PAUSE) >= 0:
                    self._resumes_at = len(tokens) + min(2 << excess, _LONGEST_PAUSE)
                break
            self._misses = 0
