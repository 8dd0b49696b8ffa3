"""A plan's limits in OpenAI's terms: its headers, and its errors."""

import math
from typing import Any

from keyturn.errors import ApiError
from keyturn_policies.limiter import Left, OverPlan
from keyturn_policies.plans import Plan

_NEVER = {
    "n": ("plan_exceeded", "n", "{allowed:,} choices, which is n times the number of prompts"),
    "context": ("context_length_exceeded", "max_tokens", "a context of {allowed:,} tokens"),
    "tokens": ("plan_exceeded", "max_tokens", "{allowed:,} tokens a minute"),
    "users": ("plan_exceeded", None, "{allowed:,} users, and this token names a new one"),
}
_NOT_YET = {
    "requests": "{allowed:,} requests a minute",
    "tokens": "{allowed:,} tokens a minute, and this request may use {asked:,}",
    "concurrency": "{allowed:,} requests at once",
}


class RateLimited(ApiError):
    def __init__(self, over: OverPlan, wait: float) -> None:
        limit, seconds = _NOT_YET[over.limit].format_map(vars(over)), max(1, math.ceil(wait))
        message = f"Rate limit reached: the plan allows {limit}. Try again in {seconds}s."
        super().__init__(429, "rate_limit_exceeded", message, headers={"retry-after": str(seconds)})
        self._type = "tokens" if over.limit == "tokens" else "requests"

    def body(self) -> dict[str, Any]:
        return {"error": super().body()["error"] | {"type": self._type}}


def refusal(over: OverPlan) -> ApiError:
    """Clients retry a 429, so what can never fit gets a 400."""
    if over.wait is not None:
        return RateLimited(over, over.wait)
    code, param, limit = _NEVER[over.limit]
    message = f"The plan allows {limit.format_map(vars(over))}. This request needs {over.asked:,}"
    advice = ": shorten the prompt, or lower `max_tokens`." if param == "max_tokens" else "."
    return ApiError(400, code, message + advice, param)


def rate_limit_headers(plan: Plan, left: Left) -> dict[str, str]:
    reset = f"{math.ceil(left.reset * 1000) / 1000:g}s"
    return {
        "x-ratelimit-limit-requests": str(plan.requests_per_minute),
        "x-ratelimit-limit-tokens": str(plan.tokens_per_minute),
        "x-ratelimit-remaining-requests": str(left.requests),
        "x-ratelimit-remaining-tokens": str(left.tokens),
        "x-ratelimit-reset-requests": reset,
        "x-ratelimit-reset-tokens": reset,
    }
