import model_signing
import pytest
from model_signing._signing.signing import Payload

from keyturn_attestation.model_digest import model_digest

FILES = ["chat_template.jinja", "config.json", "model.safetensors", "tokenizer.json"]


@pytest.fixture
def model(tmp_path):
    # `a/b` and `a.b` sort differently as paths and as strings.
    for name in [*FILES, "a/b", "a.b", "Z", ".hidden", ".git/HEAD", ".gitattributes"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    return tmp_path


def openssf_subject(folder):
    return Payload(model_signing.hashing.hash(folder)).statement.pb.subject[0].digest["sha256"]


def test_it_begins_with_the_openssf_subject_digest(model):
    assert model_digest(model).startswith(f"sha256:{openssf_subject(model)}+names:")


@pytest.mark.parametrize("name", [*FILES, "added.json"])
def test_every_file_counts(model, name):
    before = model_digest(model)
    (model / name).write_text("changed")
    assert model_digest(model) != before


def test_renaming_counts_although_openssf_misses_it(model):
    before, subject = model_digest(model), openssf_subject(model)
    (model / "chat_template.jinja").rename(model / "chat_template.unused")
    assert openssf_subject(model) == subject
    assert model_digest(model) != before


def test_a_linked_folder_is_refused_not_skipped(model):
    (model / "link").symlink_to(model / "a")
    with pytest.raises(OSError, match="cannot be hashed"):
        model_digest(model)
