"""Random system prompts that fill whole items, whatever the model's tokenizer."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import ceil
from string import ascii_lowercase
from typing import Self

from keyturn.client.probing.crowd import Guest
from keyturn.client.probing.stopwatch import Answer, Stopwatch
from keyturn.errors import ApiError, KeyturnError
from keyturn_policies.sharing import ITEM_TOKENS

SAMPLE_WORDS = 16


@dataclass(frozen=True)
class Prompts:
    items: int
    tokens_a_word: float

    @classmethod
    def fitted(cls, watch: Stopwatch, guest: Guest, most_items: int) -> Self:
        """Of as many items as the model's context takes, up to `most_items`."""
        short, long = (watch.ask(guest, _words(n * SAMPLE_WORDS)).prompt_tokens for n in (1, 2))
        for items in range(most_items, 0, -1):
            prompts = cls(items, (long - short) / SAMPLE_WORDS)
            try:
                watch.ask(guest, prompts.fresh())
                return prompts
            except ApiError as error:
                if error.status != 400:
                    raise
        raise KeyturnError(f"the model's context has no room for an item of {ITEM_TOKENS} tokens")

    @property
    def tokens(self) -> int:
        return self.items * ITEM_TOKENS

    def fresh(self) -> str:
        return _words(ceil(self.tokens / self.tokens_a_word))


class Target:
    """A tenant whose request hits or misses, as the game has it."""

    def __init__(self, watch: Stopwatch, prompts: Prompts, guest: Guest) -> None:
        self._ask, self._prompts, self._last = partial(watch.ask, guest), prompts, prompts.fresh()
        self._ask(self._last)

    def request(self, hit: bool) -> Callable[[], Answer]:
        """A hit repeats its last prompt, which is the surest to be on the device."""
        self._last = self._last if hit else self._prompts.fresh()
        return partial(self._ask, self._last)


def _words(count: int) -> str:
    """Single letters, since every tokenizer spends as many tokens on one as on another."""
    return " ".join(random.choices(ascii_lowercase, k=count))
