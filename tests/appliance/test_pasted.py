"""Invites and tokens, as they come out of mail, chat and files."""

import textwrap

import httpx2
import openai
import pytest

from keyturn.client import operator, tokens
from keyturn.client.keyfile import KeyFile, KeyStore
from keyturn.client.pasted import signed_in
from keyturn.client.tenant import Tenant
from keyturn.errors import InputError
from keyturn.protocol.tokens import Token
from tests.support.customers import Customer


def pasted(code):
    lines = textwrap.wrap(code, 72, break_on_hyphens=False)
    return [
        *(f" {code}\r\n", f'"{code}"', f"\u201c{code}\u201d", f"`{code}`", f"<{code}>"),
        *(f"\ufeff{code}\u200b", "\u00ad".join(lines), "\\\n".join(lines)),
        "".join(f"> {line}\n" for line in lines),
    ]


def with_words(code):
    return [
        *(f"Bearer {code}", f"acme,gold,{code}", f'{{"invite": "{code}"}}'),
        *(f"Here it is: {code}.", f"{code}\nBest wishes"),
    ]


def test_a_token_is_revoked_however_it_is_pasted(tmp_path):
    store = KeyStore("acme")
    store.create(key_file := KeyFile.generate("https://127.0.0.1", tmp_path))
    token = tokens.issue(key_file, "ann", 60)
    text = token.sign(key_file.identity)
    for spelling in pasted(text) + with_words(text) + pasted(token.jti):
        tokens.revoke_token(store, spelling)
    assert store.read().current_record.revocations.tokens == [token.jti]
    other = Token.issue(key_file.identity, None, 60, 1).sign(key_file.identity)
    for spelling in text[:-1], f"{text}\n{other}":
        with pytest.raises(InputError, match="neither a token"):
            tokens.revoke_token(store, spelling)


def test_an_invite_works_however_it_is_pasted_and_one_cut_short_is_named(appliance, monkeypatch):
    monkeypatch.setenv("KEYTURN_HOME", str(appliance.home.path))
    code = operator.invite("pasted", "default", 600)
    assert set(map(signed_in, pasted(code) + with_words(code))) == {code}
    tenant = Tenant("pasted", appliance.url, appliance.policy)
    for end in range(len(code)):
        with pytest.raises(InputError, match="all of it copied"):
            tenant.onboard(code[:end])
    assert tenant.onboard(f'pasted,default,"{code}"').released
    tenant.close()


def test_a_token_from_a_file_works_as_an_api_key(appliance, monkeypatch):
    token = Customer(appliance, monkeypatch).token
    for spelling in f"{token}\n", f'"{token}"\r\n':
        assert appliance.openai(spelling).models.list().data
    with pytest.raises(openai.AuthenticationError, match="Send all that"):
        appliance.openai(token[:-4]).models.list()
    with pytest.raises(httpx2.LocalProtocolError, match=token):  # the control: a plain client
        httpx2.get(appliance.url, headers={"authorization": f"Bearer {token}\n"}, verify=False)
