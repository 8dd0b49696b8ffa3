"""What of a prompt may be shared, and how much room that gets."""

import asyncio

import pytest

from keyturn.catalogue import Catalogue
from keyturn.engine.sharing.budget import pool_rules
from keyturn.engine.sharing.items import common_length, items_of, preamble, published
from keyturn.errors import KeyturnError
from keyturn.settings import SharingSettings

SYSTEM = {"role": "system", "content": "s" * 300}


def test_an_item_stands_for_all_before_it():
    one, other = items_of([1] * 128 + [3] * 255), items_of([2] * 128 + [3] * 255)
    assert len({*one, *other}) == 4 and items_of([1] * 200) == one[:1]


def test_a_template_that_moves_the_system_text_offers_no_users_text():
    async def render(chat):  # as some of Mistral's: before the last user's message
        messages = chat["messages"]
        system, *turns, last = (message["content"] for message in messages)
        return list("".join([*turns, system, last]).encode())

    def eligible(*turns):
        messages = [SYSTEM, *({"role": "user", "content": turn * 300} for turn in turns)]
        chat = {"messages": messages}
        real, offered = asyncio.run(render(chat)), asyncio.run(preamble(chat, render))
        return common_length(items_of(real), items_of(offered))

    assert (eligible("a"), eligible("a", "b")) == (2, 0)


def test_a_published_prompt_that_cannot_be_rendered_is_named():
    async def refuse(messages):
        return []

    with pytest.raises(KeyturnError, match="prompt long is longer than the model's context"):
        asyncio.run(published(Catalogue(prompts={"long": "x"}), refuse))


def budget(catalogue_items=0, room=32, **settings):
    """In a cache of 64 items, eight to the MiB."""
    catalogue = [[0] * 128 * catalogue_items] * 2
    return pool_rules(SharingSettings(**settings), catalogue, 64, room, 128 << 10).budget


def test_the_longest_request_always_fits_beside_catalogue_and_pool(caplog):
    assert [budget(), budget(20), budget(pool_mib=4), budget(32, pool_q=0)] == [16, 6, 32, 0]
    assert not caplog.text
    assert budget(room=0) == 0 and "the pool has no room" in caplog.text
    with pytest.raises(KeyturnError, match=r"the catalogue needs 4,224 tokens .* has 4,096"):
        budget(33)
    with pytest.raises(KeyturnError, match=r"the pool needs 4,096 tokens .* has 3,968"):
        budget(1, pool_mib=4)
