import re

import pytest

from keyturn.client.verification import load_policy
from keyturn.errors import InputError
from tests.support.impostor import policy_text


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "policy.toml").write_bytes(text.encode(encoding))
        return load_policy(tmp_path / "policy.toml")

    return load


@pytest.mark.parametrize("pin", ["images", "models", "operators", "amd_roots", "nvidia_roots"])
@pytest.mark.parametrize(
    "line", ["", "{} = []", '{} = [""]', '{} = ["*"]', '{} = "abc"', "{}x = ['abc']"]
)
def test_a_missing_empty_or_mistyped_pin_is_an_error(load, pin, line):
    with pytest.raises(InputError, match=pin):
        load(re.sub(f"^{pin} = .*", line.format(pin), policy_text(), flags=re.MULTILINE))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("colour = 1\n{}", "colour: unknown key"),
        ("{}settings = []", "simulated.settings: unknown key"),
        ("settings = []\n{}", "settings: List should have at least 1"),
        ("version = 2\n{}", "version"),
        ("version =\u00a01\n{}", "no-break space"),
        ("settings = [\u201cx\u201d]\n{}", "left double quotation mark"),
        ("images = [\n{}", "not valid TOML"),
        ("a = " + "[" * 5000 + "\n{}", "nested"),
        ("a." * 5000 + "a = 1\n{}", "nested"),
        ("version = " + "9" * 5000 + "\n{}", "not valid TOML"),
        ("#" * (5 << 20) + "\n{}", "larger than 4 MiB"),
    ],
    ids=lambda value: value[:24],
)
def test_errors_name_their_cause(load, text, cause):
    with pytest.raises(InputError, match=cause):
        load(text.format(policy_text()))


def test_the_home_of_no_user_is_just_a_missing_file():
    with pytest.raises(InputError, match="cannot read ~nobody-at-all"):
        load_policy("~nobody-at-all/policy.toml")


def test_no_policy_accepts_an_unprotected_cache(load):
    with pytest.raises(InputError, match="cache_modes"):
        load('cache_modes = ["off"]\n' + policy_text())


def test_a_policy_as_people_save_it(load):
    clean = load(policy_text())
    shouted = re.sub("[0-9a-f]{64,}", lambda pin: pin[0].upper(), policy_text())
    assert load(shouted.replace('["b', '[" b').replace("\n", "\r\n\r\n"), "utf-8-sig") == clean
    with pytest.raises(InputError, match="save it as UTF-8"):
        load(policy_text(), "utf-16")


@pytest.mark.parametrize("hidden", "\x85\u2028\u2029\u202e\u2067\r\v\f")
def test_no_line_that_seems_to_be_in_force_is_part_of_a_comment(load, hidden):
    pin = f'settings = ["sha256:{"0" * 64}"]\n'
    assert load(f"# Ours \u2014 fixed.\n{pin}{policy_text()}").settings  # the control
    with pytest.raises(InputError, match="line 2"):
        load(f"\n# Ours \u2014 fixed.{hidden}{pin}{policy_text()}")
