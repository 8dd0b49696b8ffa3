"""A Merkle tree, through which many challenges share one pair of slow hardware reports."""

import hashlib
from collections.abc import Sequence
from functools import reduce


def build(challenges: Sequence[bytes]) -> tuple[bytes, list[list[bytes]]]:
    """The root, and each challenge's path to it."""
    if len(challenges) == 1:
        return _leaf(challenges[0]), [[]]
    middle = len(challenges) // 2
    left, left_paths = build(challenges[:middle])
    right, right_paths = build(challenges[middle:])
    paths = [[*path, right] for path in left_paths] + [[*path, left] for path in right_paths]
    return _node(left, right), paths


def root(challenge: bytes, path: Sequence[bytes]) -> bytes:
    return reduce(_node, path, _leaf(challenge))


def _leaf(challenge: bytes) -> bytes:
    return hashlib.sha256(b"\x00" + challenge).digest()


def _node(a: bytes, b: bytes) -> bytes:
    # Only membership matters, so children are sorted and a path needs no left or right.
    return hashlib.sha256(b"\x01" + min(a, b) + max(a, b)).digest()
