"""The catalogue's file, and the settings and folder for parking."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keyturn.catalogue import MAX_PROMPTS, Catalogue, read_catalogue
from keyturn.cli.doctor import _read_settings
from keyturn.errors import InputError
from keyturn.files import parse_toml
from keyturn.runtime import Runtime
from keyturn.settings import Settings, template
from keyturn.supervisor import _link_parked

TEMPLATE = template("m", f"ed25519:{'3' * 64}")


def parking(*lines):
    text = TEMPLATE.replace("[parking]", "\n".join(["[parking]", *lines]))
    return parse_toml(text, Settings, Path("appliance.toml"))


@pytest.fixture
def read(tmp_path):
    def saved(text, encoding="utf-8"):
        (path := tmp_path / "catalogue.toml").write_bytes(text.encode(encoding))
        return read_catalogue(path)

    return saved


def test_the_digest_is_of_the_prompts_however_they_are_saved(read):
    digest = read('[prompts]\na = "one\\ntwo"\nb = "\\u00e9"').digest
    windows = "# ours\r\n\r\n[prompts]\r\nb = '\u00e9'\r\na = '''\r\none\r\ntwo'''\r\n"
    assert read(windows, "utf-8-sig").digest == digest
    assert read(windows.replace("two", "two "), "utf-8-sig").digest != digest
    assert read("[prompts]").digest is None


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "prompts: missing"),
        ('a = "text"', "a: unknown key"),
        ('[prompts]\na = ""', "prompts.a: String should have at least 1"),
        ('[prompts]\nv1.2 = "text"', "prompts.v1: Input should be a valid string"),
        ('[prompts]\n"my bot" = "text"', "a name is 1 to 64 .* not 'my bot'"),
        ('[prompts]\na = "one"\na = "two"\n', "line 3"),
        ("[prompts]\n" + "".join(f"p{i} = 'x'\n" for i in range(1001)), "at most 1000"),
    ],
    ids=range(7),
)
def test_a_bad_catalogue_is_explained(read, text, cause):
    with pytest.raises(InputError, match=rf"catalogue\.toml.*{cause}.*table \[prompts\]"):
        read(text)


def test_sentences_are_not_taken_for_nested_keys(read):
    lines = [f'p{i} = "{"Be brief. " * 40}"' for i in range(MAX_PROMPTS)]
    assert len(read("\n".join(["[prompts]", *lines])).prompts) == MAX_PROMPTS
    for before in ("", "a = '''\"'''\n", '# """\n', 'a = """\\""""\n', "a = {b = '#', "):
        with pytest.raises(InputError, match="nested too deeply"):
            read(before + '"k".' * 2000 + "k = 1")


@settings(max_examples=50)
@given(st.dictionaries(st.sampled_from("abc"), st.text("a.'\"\\\n#\u00e9", min_size=1)))
def test_any_text_reaches_a_tenant_as_it_was_written(prompts):
    lines = [f"{name} = {json.dumps(text)}" for name, text in prompts.items()]
    written = parse_toml("\n".join(["[prompts]", *lines]), Catalogue, Path())
    received = Catalogue.model_validate_json(written.model_dump_json())
    assert (received.prompts, received.digest) == (prompts, written.digest)


def test_the_doctor_reads_the_catalogue(tmp_path):
    (path := tmp_path / "appliance.toml").write_text(TEMPLATE.replace("# catalogue", "catalogue"))
    assert "catalogue.toml: No such file" in _read_settings(path)[0].detail
    (tmp_path / "catalogue.toml").write_text("[prompts]")
    assert _read_settings(path)[0].passed


def test_a_tenants_share_fits_in_the_whole():
    assert parking("ram_mib = 1", "disk_mib = 2", "tenant_mib = 3").parking.tenant_mib == 3
    assert parking("ram_mib = 0", "disk_mib = 0").parking.tenant_mib is None
    with pytest.raises(InputError, match=r"parking: tenant_mib is more than .*, 3"):
        parking("ram_mib = 1", "disk_mib = 2", "tenant_mib = 4")


def test_the_parking_folder_is_made_private_or_refused(tmp_path):
    runtime = Runtime(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=r"cannot park in .*file"):
        _link_parked(runtime, parking(f"folder = '{tmp_path}/file'"))
    _link_parked(runtime, parking(f"folder = '{tmp_path}/disk'"))
    assert runtime.parked.samefile(tmp_path / "disk")
    assert runtime.parked.stat().st_mode & 0o777 == 0o700
