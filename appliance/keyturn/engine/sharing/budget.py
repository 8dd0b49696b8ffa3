"""How much of the device's cache the catalogue and the pool may pin."""

import logging
from collections.abc import Sequence

from keyturn.engine.sharing.items import items_of
from keyturn.errors import KeyturnError
from keyturn.settings import SharingSettings
from keyturn_policies.sharing import ITEM_TOKENS, PoolRules

ADVICE = "raise engine.cache_mib, or lower engine.max_context"


def pool_rules(
    settings: SharingSettings,
    catalogue: Sequence[Sequence[int]],
    cache: int,
    room: int,
    item_bytes: int,
) -> PoolRules:
    """`cache` is its size in items, and `room` how many it can spare."""
    published = len({item for tokens in catalogue for item in items_of(tokens)})
    if published > room:
        raise KeyturnError(_lacking("the catalogue", published, room))
    room -= published

    if not settings.pool_q:
        budget = 0
    elif settings.pool_mib:
        budget = (settings.pool_mib << 20) // item_bytes
        if budget > room:
            raise KeyturnError(_lacking("the pool", budget, room))
    else:
        budget = min(cache // 4, room // 2)  # the other half is for readers of what has left
    if settings.pool_q and not budget:
        logging.getLogger("keyturn").warning("the pool has no room, and stays empty; %s", ADVICE)
    return PoolRules(budget, per_sponsor=settings.sponsor_tokens // ITEM_TOKENS)


def _lacking(what: str, items: int, room: int) -> str:
    return (
        f"{what} needs {items * ITEM_TOKENS:,} tokens of the cache, which has "
        f"{room * ITEM_TOKENS:,} to spare beside the longest request; {ADVICE}"
    )
