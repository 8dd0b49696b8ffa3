"""A credential, the key file that it came from, and the record that its holder heard of later."""

import shutil
from pathlib import Path

from keyturn.client.credential import Credential
from keyturn.client.credential_store import find_credentials
from keyturn.client.keyfile import KeyFile
from keyturn.files import read_json

V4 = Path(__file__).parent / "v4"


def test_version_4(home):
    key_file = read_json(V4 / "credentials-revoked.key", KeyFile)
    assert key_file.with_record(key_file.current_record) == key_file  # it derives the same keys
    (home / "records").mkdir(parents=True)
    shutil.copy(V4 / "heard-records.json", home / "records" / f"{key_file.tenant_id}.json")
    (store,) = find_credentials(files=[V4 / "acme.credential"])
    assert store.read() == Credential.of("acme", key_file)
    assert len(store.read().keys.later_storage_keys) == 1
