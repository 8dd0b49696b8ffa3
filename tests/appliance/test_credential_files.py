"""Credentials and policies as people paste and mount them, and the records that one follows."""

import json
import os
import textwrap
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keyturn.client import agent
from keyturn.client.credential import PREFIX, Credential, parse
from keyturn.client.credential_store import find_credentials
from keyturn.client.keyfile import MAX_CREDENTIAL_REVOCATIONS, KeyFile, KeyStore
from keyturn.client.verification import find_policy
from keyturn.errors import InputError, KeyturnError
from keyturn.protocol.record import MAX_LINEAGE, Revocations
from keyturn.protocol.signing import public_key
from keyturn_attestation.claims import Sharing
from tests.support.impostor import MODEL, policy_text

KEY_FILE = KeyFile.generate("https://127.0.0.1:1", Path("policy"))


def export(key_file=KEY_FILE, name="acme"):
    return Credential.of(name, key_file).line()


def held(key_file=KEY_FILE):
    (store,) = find_credentials(export(key_file))
    return store


def revoking(key_file, digit):
    return key_file.with_record(key_file.current_record.revoking(Revocations(tokens=[digit * 32])))


def mount(folder, **files):
    """As Kubernetes does it: each name is a link through `..data`, which is swapped."""
    version = folder / f"..{os.urandom(4).hex()}"
    version.mkdir(parents=True)
    for name, text in files.items():
        (version / name).write_text(text)
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(f"..data/{name}")
    (folder / "..new").symlink_to(version.name)
    (folder / "..new").replace(folder / "..data")


LINE = export()
PASTED = {
    "newline": f"{LINE}\n",
    "BOM and CRLF": f"\ufeff{LINE}\r\n\r\n",
    "quoted": f'"{LINE}"',
    "single quotes": f" '{LINE}'\n",
    "curly quotes": f"\u201c{LINE}\u201d\u00a0",
    "wrapped": "\r\n  ".join(textwrap.wrap(LINE, 11)),
    "continued": "\\\n".join(textwrap.wrap(LINE, 76)),
    "escaped": json.dumps(LINE + "\r\n"),
    "twice": LINE + LINE,
}


@pytest.mark.parametrize("way", PASTED)
def test_a_credential_survives_pasting(way, tmp_path, monkeypatch):
    (tmp_path / "file").write_bytes(PASTED[way].encode())
    monkeypatch.setenv("KEYTURN_CREDENTIAL", PASTED[way])
    for stores in (find_credentials(), find_credentials(files=[tmp_path / "file"])):
        assert [store.read() for store in stores] == [Credential.of("acme", KEY_FILE)]


@given(st.integers(0, len(LINE) - 2), st.text(max_size=2), st.booleans())
def test_a_changed_credential_is_refused_unquoted(place, replacement, cut):
    text = LINE[:place] + replacement + ("" if cut else LINE[place + 1 :])
    try:
        assert parse(text, "there") == parse(LINE, "there")
    except InputError as error:
        assert str(error).startswith("there ") and LINE[30:40] not in str(error)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "should hold"),
        (KEY_FILE.model_dump_json(), "should hold"),
        (LINE[:-9], "all of it copied"),
        (f"{PREFIX}v2.abcd", "upgrade"),
    ],
    ids=["empty", "key file", "cut", "later"],
)
def test_errors_name_the_cause(text, cause):
    with pytest.raises(InputError, match=cause):
        find_credentials(text)


def test_a_credential_in_place_of_its_path_is_not_shown(keyturn, monkeypatch):
    shown = keyturn("tenant", "agent", "--credential", LINE, status=2)
    monkeypatch.setenv("KEYTURN_CREDENTIAL_FILE", LINE[5:])
    shown += keyturn("tenant", "agent", status=2)
    assert shown.count("is no path") == 2 and LINE[30:40] not in shown


def test_export_prints_one_line_without_the_identity_or_the_cache_key(keyturn):
    KeyStore("acme").create(KEY_FILE)
    assert keyturn("tenant", "export", "acme", "--release-only") == LINE + "\n"
    assert "--release-only" in keyturn("tenant", "export", "acme", status=2)
    values = Credential.of("acme", KEY_FILE).model_dump().values()
    assert KEY_FILE.keys.storage_key in values  # the control
    assert KEY_FILE.identity not in values and KEY_FILE.keys.cache_key not in values
    KeyStore("acme").update(KeyFile.erased)
    assert "erased" in keyturn("tenant", "export", "acme", "--release-only", status=1)


def test_an_agent_takes_key_files_before_the_environment(monkeypatch):
    def watched(*names):
        return [(type(c).__name__, c.store.name) for c in agent.charges(names, [], None, None)]

    with pytest.raises(InputError, match="KEYTURN_CREDENTIAL"):
        watched()
    KeyStore("own").create(KEY_FILE)
    monkeypatch.setenv("KEYTURN_CREDENTIAL", LINE)
    with pytest.raises(InputError, match="no policy"):
        watched()
    monkeypatch.setenv("KEYTURN_POLICY", policy_text())
    assert watched() == watched("acme") == [("Holder", "acme")]
    assert watched("own") == [("Tenant", "own")]
    assert watched("own", "acme") == [("Tenant", "own"), ("Holder", "acme")]


def test_swapped_links_are_followed(tmp_path, monkeypatch):
    mount(tmp_path, credential=LINE, policy=policy_text())
    monkeypatch.setenv("KEYTURN_CREDENTIAL_FILE", str(tmp_path / "credential"))
    monkeypatch.setenv("KEYTURN_POLICY_FILE", str(tmp_path / "policy"))
    (store,), policy = find_credentials(), find_policy(None)
    later, other_model = KEY_FILE.without_credentials(), MODEL.replace("11", "12")
    with pytest.raises(KeyturnError, match="revoked"):
        store.hear(later.record)
    assert policy().models == [MODEL]
    mount(tmp_path, credential=export(later), policy=policy_text().replace(MODEL, other_model))
    assert (store.read().releaser, policy().models) == (later.releaser, [other_model])


def test_a_policy_comes_by_option_then_from_the_environment_then_from_memory(tmp_path, monkeypatch):
    def model(digit):
        return MODEL.replace("1", digit)

    for digit in "56":
        (tmp_path / digit).write_text(policy_text().replace(MODEL, model(digit)))
    remembered = str(tmp_path / "5")
    monkeypatch.setenv("KEYTURN_POLICY", "")
    assert find_policy(None, remembered)().models == [model("5")]
    monkeypatch.setenv("KEYTURN_POLICY", f"{tmp_path / '6'}\n")
    assert find_policy(None, remembered)().models == [model("6")]
    monkeypatch.setenv("KEYTURN_POLICY", "\ufeff" + policy_text().replace("\n", "\r\n"))
    assert find_policy(None, remembered)().models == [MODEL]
    assert find_policy(tmp_path / "6", remembered)().models == [model("6")]
    monkeypatch.setenv("KEYTURN_POLICY", "images = [")
    with pytest.raises(InputError, match="KEYTURN_POLICY is not valid TOML"):
        find_policy(None, remembered)()
    monkeypatch.setenv("KEYTURN_POLICY_FILE", remembered)
    with pytest.raises(InputError, match="both set"):
        find_policy(None)


@pytest.mark.parametrize("writable", [True, False])
def test_the_newest_record_outlasts_the_process_if_there_is_a_home(home, writable):
    if not writable:
        home.touch()  # even root can put nothing beneath a file
    newer, store = revoking(KEY_FILE, "1"), held()
    store.hear(newer.record)
    assert store.read().record == newer.record
    assert held().read().record == (newer if writable else KEY_FILE).record


def test_a_record_that_the_tenant_did_not_sign_is_not_followed(home):
    store, record = held(), revoking(KEY_FILE, "1").current_record
    with pytest.raises(KeyturnError, match="cannot read"):
        store.hear(record.sign(KEY_FILE.releaser))
    (stored,) = (home / "records").iterdir()
    stored.write_text(json.dumps({"records": [record.sign(KEY_FILE.releaser)]}))
    with pytest.raises(InputError, match="damaged"):
        store.read()


def test_diverged_records_are_both_kept_until_a_key_file_merges_them():
    one, other = revoking(KEY_FILE, "1"), revoking(revoking(KEY_FILE, "2"), "3")
    with pytest.raises(KeyturnError, match="cannot merge"):
        held(one).hear(other.record)
    store = held(one)
    assert store.diverged
    merged = one.with_record(one.current_record.reconciled(other.current_record))
    store.hear(merged.record)
    assert not store.diverged and store.read().record == merged.record


def test_a_credential_follows_changes_past_the_lineage_but_forgets_no_erasure():
    start = KEY_FILE.rotated()
    start = far = start.with_record(start.current_record.choosing("private", Sharing()))
    for _ in range(MAX_LINEAGE + 1):
        far = far.with_record(far.rotated().current_record.choosing("private", Sharing()))
    assert not far.current_record.may_replace(start.current_record)
    store = held(start)
    store.hear(far.record)
    assert store.read().record == far.record
    with pytest.raises(KeyturnError, match="cannot merge"):
        store.hear(start.erased().record)
    assert store.diverged


def test_every_copy_of_the_key_file_follows_a_revocation_of_credentials():
    revoked, busy = KEY_FILE.without_credentials(), KEY_FILE
    for digit in "1234":
        busy = revoking(busy, digit)
    merged = busy.with_record(busy.current_record.reconciled(revoked.current_record))
    assert merged.current_record.releaser == public_key(revoked.releaser)
    assert merged.releaser == revoked.releaser != KEY_FILE.releaser
    assert merged.keys.later_storage_keys == revoked.keys.later_storage_keys != []
    assert merged.keys.storage_key == KEY_FILE.keys.storage_key
    assert KEY_FILE.erased().without_credentials().current_record.erased


def test_revocations_of_credentials_end_where_a_release_would():
    last = Revocations(credentials=MAX_CREDENTIAL_REVOCATIONS)
    full = KEY_FILE.with_record(KEY_FILE.current_record.revoking(last))
    assert len(held(full).read().keys.later_storage_keys) == MAX_CREDENTIAL_REVOCATIONS
    with pytest.raises(KeyturnError, match="reinvite"):
        full.without_credentials()
