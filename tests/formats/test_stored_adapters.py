"""An appliance's folder of adapters, and the key file whose record names them."""

import shutil
from contextlib import closing
from pathlib import Path

import numpy as np

from keyturn.client.keyfile import KeyFile
from keyturn.files import read_json
from tests.support.libraries import Engine, Owner

V4 = Path(__file__).parent / "v4"
MODEL = f"sha256:{'7' * 64}"


def test_version_4(tmp_path):
    """`after` was added after a revocation of credentials, and a third adapter was removed."""
    key_file = read_json(V4 / "adapters.key", KeyFile)
    assert key_file.with_record(key_file.current_record) == key_file
    folder = shutil.copytree(V4 / "adapters", tmp_path / "adapters" / key_file.tenant_id).parent
    with closing(Engine(folder, MODEL, modules={"layer": (2, 3)})) as engine:
        owner = Owner(engine, key_file)
        assert owner.states() == {"before": "served", "after": "served"}
        for name, value in ("before", 1), ("after", 2):
            a, b = owner.weights(name).values()
            assert np.array_equal(b @ a, np.full((2, 3), 8 * value**2))
