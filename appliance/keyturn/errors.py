"""Errors that a person can act on. None of them carries a prompt, a token or a key."""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pydantic import ValidationError


class KeyturnError(Exception):
    """Something was refused, or failed."""

    exit_status = 1


class InputError(KeyturnError):
    """An argument or a file cannot be used."""

    exit_status = 2


class Unreachable(KeyturnError):
    """The appliance did not answer."""


class AttestationRefused(KeyturnError):
    """The appliance's evidence does not satisfy the policy, so nothing secret was sent."""

    def __init__(self, reasons: list[str]) -> None:
        super().__init__(reasons)
        self.reasons = reasons

    def __str__(self) -> str:
        return "the appliance's evidence was refused: " + "; ".join(self.reasons)


class ApiError(KeyturnError):
    """An HTTP error in OpenAI's shape. A `stale_record` error may carry the newer record."""

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        param: str | None = None,
        record: str | None = None,
        headers: Mapping[str, str] = {},
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param, self.record = status, code, param, record
        self.headers = headers

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        error = {"message": str(self), "type": kind, "code": self.code, "param": self.param}
        return {"error": error | ({"record": self.record} if self.record else {})}

    def event(self) -> bytes:
        """For a stream whose status is sent already."""
        return f"data: {json.dumps(self.body())}\n\n".encode()


def engine_unavailable() -> ApiError:
    return ApiError(503, "engine_unavailable", "The engine is starting or has failed. Try again.")


def key_not_released() -> ApiError:
    return ApiError(
        503,
        "key_not_released",
        "This tenant's key is not in the engine. Run `keyturn tenant release`, or its agent.",
    )


def key_erased() -> ApiError:
    return ApiError(
        503,
        "key_not_released",
        "This tenant has erased its key and cache. `keyturn tenant release` starts afresh.",
    )


def key_withdrawn() -> ApiError:
    return ApiError(
        503, "key_not_released", "This tenant's key was rotated or erased during the request."
    )


def model_not_found(served: str) -> ApiError:
    message = f"No such model. This appliance serves `{served}`, and this tenant's adapters."
    return ApiError(404, "model_not_found", message, "model")


def stale_record(newer: str | None = None) -> ApiError:
    return ApiError(409, "stale_record", "The appliance has a newer record.", record=newer)


def stale_statement() -> ApiError:
    return ApiError(409, "stale_statement", "The appliance has restarted. Verify it again.")


def problems(error: ValidationError) -> list[tuple[str, str]]:
    """Each fault's place and cause, never its value."""
    causes = {
        "extra_forbidden": "unknown key",
        "missing": "missing",
        "union_tag_invalid": "of an unknown version or kind",
    }
    return [
        (
            ".".join(str(step)[:80] for step in fault["loc"]),
            causes.get(fault["type"], fault["msg"].removeprefix("Value error, ")),
        )
        for fault in error.errors(include_input=False, include_url=False)[:10]
    ]


def explain(error: ValidationError) -> str:
    return "; ".join(f"{place}: {cause}" if place else cause for place, cause in problems(error))
