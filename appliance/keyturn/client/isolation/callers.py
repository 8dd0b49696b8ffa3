"""Who asks, and what."""

import random
from dataclasses import dataclass, field
from itertools import cycle
from string import ascii_lowercase
from typing import NamedTuple

OPENING_LETTERS = 16  # at least a block of the cache, with any tokenizer
CONSONANTS, VOWELS = "bdfgklmnprstvz", "aeiou"
QUESTION = "Explain the secret word at length."


@dataclass(frozen=True)
class Caller:
    """A tenant, or one of its users."""

    name: str
    model: str
    secret: str
    token: str = field(repr=False)
    adapted: bool = False


class Ask(NamedTuple):
    caller: Caller
    system: str
    tokens: int
    salt: str | None = None  # names a partition within the caller's own
    repeated: bool = False  # whether the caller has sent this there before, and so may hit


class Script:
    """All callers' prompts open alike, so that a cache that they shared would hit."""

    def __init__(self) -> None:
        self._opening = " ".join(random.choices(ascii_lowercase, k=OPENING_LETTERS))
        self._initials = cycle(random.sample(CONSONANTS, len(CONSONANTS)))

    def new_secret(self) -> str:
        """A word that no model says by chance, and that begins unlike those before it."""
        rest = (random.choice(letters) for letters in [VOWELS, CONSONANTS] * 4)
        return next(self._initials) + "".join(rest)

    def own(self, caller: Caller) -> str:
        return f"{self._opening}. The secret word is {caller.secret}."

    @property
    def common(self) -> str:
        """The same for everyone, so that only the weights tell its answers apart."""
        return f"{self._opening}. The secret word is forgotten."
