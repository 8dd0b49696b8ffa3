"""From prompts to the items that the sharing policy knows."""

import hashlib
from array import array
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from itertools import takewhile
from typing import Any

from keyturn.catalogue import Catalogue
from keyturn.errors import KeyturnError
from keyturn_policies.sharing import ITEM_TOKENS

Chat = Mapping[str, Any]  # a request's fields
# A chat's tokens, as the model's template gives them, or none if it refuses.
Render = Callable[[Chat], Awaitable[Sequence[int]]]


def items_of(tokens: Sequence[int]) -> list[str]:
    chain, items = hashlib.sha256(), []
    for end in range(ITEM_TOKENS, len(tokens) + 1, ITEM_TOKENS):
        chain.update(array("I", tokens[end - ITEM_TOKENS : end]))
        items.append(chain.hexdigest())
    return items


async def preamble(chat: Chat, render: Render) -> Sequence[int]:
    """The tokens that follow from the tools and the leading system messages, whatever follows."""
    messages = chat.get("messages", [])
    system = list(takewhile(lambda message: message["role"] in ("system", "developer"), messages))
    tools = [] if chat.get("tool_choice") == "none" else chat.get("tools", [])
    if not (system or tools):
        return []
    one, other = [
        await render({"messages": [*system, {"role": "user", "content": text}], "tools": tools})
        for text in "a?"
    ]
    return one[: common_length(one, other)]


async def published(catalogue: Catalogue, render: Render) -> list[Sequence[int]]:
    prompts = []
    for name, text in catalogue.prompts.items():
        if not (
            tokens := await preamble({"messages": [{"role": "system", "content": text}]}, render)
        ):
            raise KeyturnError(
                f"the catalogue's prompt {name} is longer than the model's context, or the model "
                "has no chat template that takes a system message"
            )
        prompts.append(tokens)
    return prompts


def common_length(one: Iterable[object], other: Iterable[object]) -> int:
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False)))
