"""A generation, between the gateway and the engine.

The engine answers in frames, each of which says how many tokens it has generated so far. Only it
can count a prompt, so it sends the request's size first, and schedules nothing until the gateway
has granted it. The grant is the end of the request's body, which the gateway holds back until then.
"""

import struct
from collections.abc import Iterable, Iterator
from enum import IntEnum

HEAD = struct.Struct(">BQI")  # the kind, the tokens generated, and the length of what follows
SIZE_FIELDS = struct.Struct(">4Q")  # a `limiter.Size`
GRANT = struct.Struct(">Q")  # the most tokens that each choice may generate


class Kind(IntEnum):
    SIZE = 1
    PROGRESS = 2  # nothing but the count
    EVENT = 3  # of a stream
    WHOLE = 4  # an answer that is not streamed
    ERROR = 5  # a status, a space and a body in OpenAI's shape


def frame(kind: Kind, tokens: int, content: bytes = b"") -> bytes:
    return HEAD.pack(kind, tokens, len(content)) + content


def frames_in(pieces: Iterable[bytes]) -> Iterator[tuple[int, int, bytes]]:
    """The kind, tokens and content of each whole frame, as soon as it has come."""
    pending = bytearray()
    for piece in pieces:
        pending += piece
        while len(pending) >= HEAD.size:
            kind, tokens, size = HEAD.unpack_from(pending)
            if len(pending) < (end := HEAD.size + size):
                break
            yield kind, tokens, bytes(pending[HEAD.size : end])
            del pending[:end]
