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
    cache_tokens: int,
    longest_request: int,
    token_bytes: int,
) -> PoolRules:
    """The longest request must always fit beside both, or it would hold up the queue for ever."""
    spare = (cache_tokens - longest_request) // ITEM_TOKENS
    published = len({item for tokens in catalogue for item in items_of(tokens)})
    if published > max(spare, 0):
        raise KeyturnError(_lacking("the catalogue", published, spare))
    spare = max(spare - published, 0)

    if not settings.pool_q:
        budget = 0
    elif settings.pool_mib:
        budget = (settings.pool_mib << 20) // token_bytes // ITEM_TOKENS
        if budget > spare:
            raise KeyturnError(_lacking("the pool", budget, spare))
    else:
        budget = min(cache_tokens // 4 // ITEM_TOKENS, spare)
    if settings.pool_q and not budget:
        logging.getLogger("keyturn").warning("the pool has no room, and stays empty; %s", ADVICE)
    return PoolRules(budget, per_sponsor=settings.sponsor_tokens // ITEM_TOKENS)


def _lacking(what: str, items: int, spare: int) -> str:
    return (
        f"{what} needs {items * ITEM_TOKENS:,} tokens of the cache, which has "
        f"{max(spare, 0) * ITEM_TOKENS:,} to spare beside the longest request; {ADVICE}"
    )
