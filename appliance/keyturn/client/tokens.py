"""Issuing and revoking tokens. Both are offline; a visit then tells the appliance."""

import re
import time
from collections.abc import Callable

from keyturn.client.keyfile import KeyFile, KeyStore
from keyturn.client.pasted import signed_in, unwrapped
from keyturn.errors import InputError, KeyturnError
from keyturn.protocol.record import CLOCK_SKEW_SECONDS, MAX_REVOCATIONS, Revocations
from keyturn.protocol.signing import BadSignature, public_key
from keyturn.protocol.tokens import TOKEN_ID, Token, user_id

MAX_USER_LENGTH = 256


def issue(key_file: KeyFile, user: str | None, lifetime: float) -> Token:
    uid = None if user is None else _user_id(key_file, user)
    cut_off = key_file.current_record.revocations.until_ms(uid)
    return Token.issue(key_file.identity, user, lifetime, _now_ms(), after_ms=cut_off)


def revoke_token(store: KeyStore, token_or_id: str) -> None:
    text = signed_in(token_or_id) or unwrapped(token_or_id)

    def one_token(key_file: KeyFile) -> Revocations:
        if re.fullmatch(TOKEN_ID, text.lower()):
            return Revocations(tokens=[text.lower()])
        try:
            return Revocations(tokens=[Token.verify(text, public_key(key_file.identity)).jti])
        except BadSignature:
            raise InputError(f"that is neither a token of {store.name} nor a token's id") from None

    _revoke(store, one_token)


def revoke_user(store: KeyStore, user: str) -> None:
    def one_user(key_file: KeyFile) -> Revocations:
        uid = _user_id(key_file, user)
        return Revocations(users_until_ms={uid: _cut_off(key_file, uid)})

    _revoke(store, one_user)


def revoke_all(store: KeyStore) -> None:
    _revoke(store, lambda key_file: Revocations(all_until_ms=_cut_off(key_file, None)))


def _cut_off(key_file: KeyFile, uid: str | None) -> int:
    """Late enough for tokens from a faster clock, and for those dated past an earlier cut-off."""
    held = key_file.current_record.revocations
    earlier = [held.until_ms(uid)] if uid else [held.all_until_ms, *held.users_until_ms.values()]
    return max(_now_ms() + CLOCK_SKEW_SECONDS * 1000, max(earlier) + 1)


def _revoke(store: KeyStore, choose: Callable[[KeyFile], Revocations]) -> None:
    def revoking(key_file: KeyFile) -> KeyFile:
        more = choose(key_file)
        record = key_file.current_record.revoking(more)
        if len(record.revocations) > MAX_REVOCATIONS and not more.all_until_ms:
            raise KeyturnError(
                f"a record holds {MAX_REVOCATIONS:,} revocations at most; "
                "revoke with --all, which clears the list, and issue new tokens"
            )
        return key_file.with_record(record)

    store.update(revoking)


def _user_id(key_file: KeyFile, user: str) -> str:
    # An empty name is most likely an unset shell variable, and must not mean the whole tenant.
    if not (user.strip() and user.isprintable() and len(user) <= MAX_USER_LENGTH):
        raise InputError(f"a user's name is 1 to {MAX_USER_LENGTH} printable characters")
    return user_id(key_file.identity, user)


def _now_ms() -> int:
    return time.time_ns() // 1_000_000
