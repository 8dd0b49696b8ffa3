"""Many quiet tenants and a few busy ones, most of whom use a common template."""

from collections.abc import Iterator
from itertools import accumulate, count
from random import Random

from keyturn_policies.bill.trace import Request

DAY = 86_400
SIGMA = 1.8  # of the logarithm of a tenant's requests a day, whose median is one
TEMPLATES = 2000
TEMPLATE_USERS = 0.7
PROMPT_BLOCKS = 15  # and one more, which never repeats


def generate(tenants: int, days: float, seed: int) -> Iterator[Request]:
    """Arrivals are Poisson, and the k-th template is chosen in proportion to 1/k."""
    random = Random(seed)
    rates = list(accumulate(random.lognormvariate(0, SIGMA) / DAY for _ in range(tenants)))
    popularity = [1 / rank for rank in range(1, TEMPLATES + 1)]
    prompts = [
        template if random.random() < TEMPLATE_USERS else TEMPLATES + tenant
        for tenant, template in enumerate(random.choices(range(TEMPLATES), popularity, k=tenants))
    ]
    questions, now = count((TEMPLATES + tenants) * PROMPT_BLOCKS), 0.0
    while (now := now + random.expovariate(rates[-1])) < days * DAY:
        [tenant] = random.choices(range(tenants), cum_weights=rates)
        start = prompts[tenant] * PROMPT_BLOCKS
        blocks = [*range(start, start + PROMPT_BLOCKS), next(questions)]
        yield Request(round(now, 3), f"t{tenant}", blocks, PROMPT_BLOCKS)
