"""200 users of seven tenants, all at once, through the `openai` package."""

import asyncio
from collections import Counter

import openai

import keyturn
from keyturn.client import usage
from tests.support.customers import ALWAYS, Customer

USERS, TENANTS = 200, 7
LETTERS = {str(letter): 100 for letter in range(97, 123)}  # so that each token is one character


def assert_charged_as_delivered(appliance, monkeypatch, prompt_tokens):
    """`prompt_tokens` counts a system message's and a user's, without asking the appliance."""
    tenants = [Customer(appliance, monkeypatch) for _ in range(TENANTS)]

    async def converse(client, number):
        tenant, user = tenants[number % TENANTS], f"user {number}"
        create = client.with_options(api_key=tenant.token_for(user)).chat.completions.create
        messages = [{"role": "system", "content": user}, {"role": "user", "content": "crowd"}]
        ask = {"model": appliance.model.name, "messages": messages, "logit_bias": LETTERS}
        ask |= {"max_tokens": 2 + number % 4, "n": 1 + (number % 25 == 0)}
        if number % 2:
            chunks = await create(**ask, stream=True)
            parts = [choice.delta.content async for chunk in chunks for choice in chunk.choices]
        else:
            parts = [choice.message.content for choice in (await create(**ask)).choices]
        delivered = len("".join(filter(None, parts)))
        assert delivered == ask["n"] * ask["max_tokens"]
        return (tenant.name, user), (1, 0, prompt_tokens(user, "crowd"), delivered)

    async def crowd():
        http = keyturn.async_http_client(appliance.url, policy=appliance.policy)
        options = {"base_url": f"{appliance.url}/v1", "max_retries": 0, "timeout": 300}
        async with openai.AsyncOpenAI(api_key="none", http_client=http, **options) as client:
            return dict(await asyncio.gather(*(converse(client, n) for n in range(USERS))))

    delivered = asyncio.run(crowd())
    charged = {
        (tenant.name, row["user"]): tuple(row[name] for name in usage.COUNTS[:4])
        for tenant in tenants
        for row in tenant.rows()
    }
    assert charged == delivered and len(charged) == USERS
    totals = Counter()
    for (name, _), (_, _, prompt, completion) in delivered.items():
        totals[name] += prompt + completion
    billed = usage.by_account(usage.of_everyone(appliance.url, appliance.policy, ALWAYS))
    assert totals.items() <= {row["tenant"]: row["total_tokens"] for row in billed}.items()
