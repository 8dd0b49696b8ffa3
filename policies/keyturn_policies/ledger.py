"""Who holds how much of a cache, and what goes when room or time runs out."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from math import inf


@dataclass(slots=True)
class _Account[Key: Hashable]:
    owner: Hashable
    size: int = 0
    keys: OrderedDict[Key, None] = field(default_factory=OrderedDict)


@dataclass(slots=True)
class _Entry[Key: Hashable]:
    account: _Account[Key]
    ends: float


class Ledger[Key: Hashable]:
    """The least recently used goes first. An owner at its cap loses its own keys, so however
    much it sends, it displaces no more than that cap of others'. Time must never run backwards."""

    def __init__(
        self,
        total: float = inf,
        per_owner: float = inf,
        seconds: float = inf,
        size_of: Callable[[Key], int] = lambda key: 1,
    ) -> None:
        self.total, self.per_owner, self.seconds, self.size = total, per_owner, seconds, 0
        self._size_of = size_of
        self._entries: OrderedDict[Key, _Entry[Key]] = OrderedDict()
        self._accounts: dict[Hashable, _Account[Key]] = {}

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def held_by(self, owner: Hashable) -> int:
        return account.size if (account := self._accounts.get(owner)) else 0

    def keys_of(self, owner: Hashable) -> list[Key]:
        return list(account.keys) if (account := self._accounts.get(owner)) else []

    def oldest(self) -> Key:
        return next(iter(self._entries))

    def keep(
        self, owner: Hashable, chain: Sequence[Key], now: float, cap: float = inf
    ) -> list[Key]:
        """Add or renew a prompt's keys, and return those that had to go, which may be among them.

        A key stays with the owner that added it. The chain's end counts as the older, since it is
        of no use without the start. `cap` lowers this owner's.
        """
        entries, ends = self._entries, now + self.seconds
        for key in reversed(chain):
            if entry := entries.get(key):
                entry.ends = ends
                entries.move_to_end(key)
                entry.account.keys.move_to_end(key)
            else:
                account = self._accounts.get(owner) or _Account(owner)
                self._accounts[owner], account.keys[key] = account, None
                account.size += (size := self._size_of(key))
                self.size += size
                entries[key] = _Entry(account, ends)
        gone = []
        while self.held_by(owner) > min(self.per_owner, cap):
            gone.append(self.remove(next(iter(self._accounts[owner].keys))))
        while self.size > self.total:
            gone.append(self.remove(self.oldest()))
        return gone

    def expire(self, now: float) -> list[Key]:
        gone = []
        while self._entries and self._entries[key := self.oldest()].ends <= now:
            gone.append(self.remove(key))
        return gone

    def remove(self, key: Key) -> Key:
        account = self._entries.pop(key).account
        del account.keys[key]
        account.size -= (size := self._size_of(key))
        self.size -= size
        if not account.keys:
            del self._accounts[account.owner]
        return key
