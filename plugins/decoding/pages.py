"""Which pages of the KV cache go to whom."""

import heapq
from collections.abc import Sequence


class KeepLast:
    """Keeps the last finished sequence, so that a chat's next turn computes only what is new."""

    def __init__(self, pages: int, page_tokens: int) -> None:
        self._page_tokens = page_tokens
        self._free = list(range(pages))  # a heap: low pages first keeps the touched memory small
        self._kept_table: list[int] = []
        self._kept_tokens: Sequence[int] = ()

    def match(self, tokens: Sequence[int]) -> tuple[list[int], int]:
        shared = 0
        for wanted, kept in zip(tokens, self._kept_tokens, strict=False):
            if wanted != kept:
                break
            shared += 1
        table, self._kept_table, self._kept_tokens = self._kept_table, [], ()
        self.truncate(table, shared)
        return table, shared

    def reserve(self, table: list[int], length: int) -> bool:
        lacking = self._pages_for(length) - len(table)
        if lacking > len(self._free):
            self.release([], ())
        if lacking > len(self._free):
            return False
        table.extend(heapq.heappop(self._free) for _ in range(lacking))
        return True

    def truncate(self, table: list[int], length: int) -> None:
        while len(table) > self._pages_for(length):
            heapq.heappush(self._free, table.pop())

    def release(self, table: list[int], tokens: Sequence[int]) -> None:
        self.truncate(self._kept_table, 0)
        self._kept_table, self._kept_tokens = table, tokens

    def _pages_for(self, length: int) -> int:
        return -(-length // self._page_tokens)
