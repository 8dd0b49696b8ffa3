"""keyturn's Python interface: HTTP clients for `openai` that verify before they send."""

from typing import TYPE_CHECKING, Any

from keyturn.errors import AttestationRefused, KeyturnError

if TYPE_CHECKING:
    from keyturn.client.transport import async_http_client, http_client

__all__ = ["AttestationRefused", "KeyturnError", "async_http_client", "http_client"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the command line starts fast.
    if name in __all__:
        from keyturn.client import transport

        return getattr(transport, name)
    raise AttributeError(f"module 'keyturn' has no attribute {name!r}")
