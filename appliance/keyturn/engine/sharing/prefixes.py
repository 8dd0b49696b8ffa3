"""The blocks behind the sharing policy's items, and who holds them.

They never enter vLLM's prefix cache, whose contents and order follow from everybody's requests.
What a request reads is settled as it arrives, so waiting in the queue does not change it.

Readers can keep retired items pinned. So that all pins fit in the room given, fillers start in
order, each once its items fit. That always comes about: the pool itself fits, and whoever holds
an item that left before a filler's came in is an older request, which needs no later filler.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from keyturn.engine.launch import BLOCK_SIZE
from keyturn.engine.sharing.items import common_length, items_of
from keyturn.engine.ticket import Ticket
from keyturn_policies.sharing import ITEM_TOKENS, PRIVATE, PoolRules, SharingPolicy

ITEM_BLOCKS = ITEM_TOKENS // BLOCK_SIZE


@dataclass(slots=True, eq=False)
class _Prefix:
    """One item. The catalogue or the pool holds it, and so does each request that reads it."""

    blocks: list[Any] = field(default_factory=list)  # none until it is filled
    holders: int = 1
    has_room: bool = False


@dataclass(slots=True)
class _Reading:
    chain: list[_Prefix]
    needs: int  # of the chain. A filler computes the rest.


class Prefixes:
    """`start_filler` has the appliance compute tokens under its own key, in a request that no
    tenant can cancel or slow, and gives that request's id."""

    def __init__(self, block_pool: Any, start_filler: Callable[[Sequence[int]], str]) -> None:
        self._block_pool, self._start_filler = block_pool, start_filler
        self._held: dict[str, _Prefix] = {}
        self._readings: dict[str, _Reading] = {}
        self._room = 0
        self.fillers: dict[str, None] = {}  # in order
        self.policy = SharingPolicy[str](PoolRules(budget=0))

    def open(self, rules: PoolRules, catalogue: Sequence[Sequence[int]], room: int) -> None:
        self._room = room
        published = [items_of(tokens) for tokens in catalogue]
        self.policy = SharingPolicy(rules, {item for items in published for item in items})
        for items, tokens in zip(published, catalogue, strict=True):
            self._fill(items, tokens)

    def arrive(self, request_id: str, ticket: Ticket, tokens: Sequence[int], now: float) -> None:
        items = items_of(tokens) if ticket.member != PRIVATE else []
        # A template may put the system text elsewhere in the real prompt, so the two are compared.
        eligible = common_length(items, ticket.eligible)
        served = self.policy.serve(ticket.member, items, eligible, now)
        self._read(request_id, items[: served.hits], served.hits)
        self.retire(served.retired)
        if served.admitted:
            self._fill(items[: served.admitted.stop], tokens)

    def leave(self, request_id: str) -> None:
        self.fillers.pop(request_id, None)
        if reading := self._readings.pop(request_id, None):
            self._release(reading.chain)

    def retire(self, items: Iterable[str]) -> None:
        """Readers keep their blocks, but nobody finds them again, even if the item comes back."""
        for item in items:
            if item not in self.policy.catalogue:
                self._release([self._held.pop(item)])

    def make_room(self) -> None:
        for filler in self.fillers:
            lacking = [prefix for prefix in self._readings[filler].chain if not prefix.has_room]
            if len(lacking) > self._room:
                return
            self._room -= len(lacking)
            for prefix in lacking:
                prefix.has_room = True

    def is_ready(self, request_id: str) -> bool:
        if not (reading := self._readings.get(request_id)):
            return True
        filled = all(prefix.blocks for prefix in reading.chain[: reading.needs])
        return filled and reading.chain[-1].has_room

    def blocks(self, request_id: str) -> list[Any]:
        reading = self._readings.get(request_id)
        return [block for prefix in reading.chain for block in prefix.blocks] if reading else []

    def adopt(self, filler: str, blocks: Sequence[Any]) -> bool:
        """Pin the blocks that a filler has computed. Says whether anybody wants more of it."""
        chain = self._readings[filler].chain
        for place, prefix in enumerate(chain[: len(blocks) // ITEM_BLOCKS]):
            if not prefix.blocks:
                prefix.blocks = list(blocks[place * ITEM_BLOCKS : (place + 1) * ITEM_BLOCKS])
                self._block_pool.touch(prefix.blocks)
        return any(not p.blocks and p.holders > 1 for p in chain[self._readings[filler].needs :])

    def _fill(self, items: Sequence[str], tokens: Sequence[int]) -> None:
        if new := [item for item in items if item not in self._held]:
            self._held |= {item: _Prefix() for item in new}
            filler = self._start_filler(tokens[: len(items) * ITEM_TOKENS])
            self.fillers[filler] = None
            self._read(filler, items, len(items) - len(new))

    def _read(self, request_id: str, items: Sequence[str], needs: int) -> None:
        if chain := [self._held[item] for item in items]:
            self._readings[request_id] = _Reading(chain, needs)
            for prefix in chain:
                prefix.holders += 1

    def _release(self, chain: Iterable[_Prefix]) -> None:
        for prefix in chain:
            prefix.holders -= 1
            if not prefix.holders:
                self._room += prefix.has_room
                self._block_pool.free_blocks(prefix.blocks)
