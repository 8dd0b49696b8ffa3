"""OpenAI's routes that are not served, and what to use instead."""

from keyturn.errors import ApiError


def unknown_route(path: str) -> ApiError:
    return ApiError(404, "unknown_route", "This appliance serves no such route.")
