import re
import tomllib
from importlib.resources import files

import pytest

from keyturn_attestation.claims import REGISTERS, platform_of
from keyturn_attestation.simulate import cpu, pki
from keyturn_attestation.verify import snp
from keyturn_policies.release import ReleasePolicy

each_platform = pytest.mark.parametrize("platform", REGISTERS)


def text_of(platform):
    return (files("keyturn_policies") / "examples" / f"{platform}.toml").read_text()


def load(text):
    return ReleasePolicy.model_validate(tomllib.loads(text))


@each_platform
def test_an_example_pins_only_what_cannot_exist(platform):
    policy = load(text_of(platform))
    (image,), (signer,) = policy.images, policy.releases.identities
    assert policy.platforms == [platform_of(image)] == [platform]
    for pin in [*image.values(), *policy.models, *policy.operators]:
        assert re.fullmatch(r"((\+?\w+:)?0+)+", pin)
    assert signer.issuer.endswith(".invalid") and not policy.releases.keys
    assert not policy.simulated


@each_platform
def test_an_example_shows_every_key_and_loads_with_all_of_them_on(platform):
    policy = load(re.sub(r"(?m)^# (\w+ = )", r"\1", text_of(platform)))
    unused = {*REGISTERS, "simulated"} - {platform}
    assert type(policy).model_fields.keys() - policy.model_fields_set == unused
    for table in (policy.releases, policy.gpu, getattr(policy, platform)):
        assert table.model_fields_set == type(table).model_fields.keys()


def test_the_hosts_acpi_is_the_tenants_to_accept():
    assert load(text_of("snp")).snp.accept_host_acpi is False


def test_the_floors_agree_and_the_simulator_meets_them():
    rules = load(text_of("snp")).snp
    floor = rules.minimum_tcb["genoa"].model_copy(update={"mitigations": 0})
    assert load(text_of("azure")).azure.minimum_tcb["genoa"] == floor
    chip = pki.Signer(key=pki.dump_key(pki.p384()), chain=[])
    claims = snp.parse_unverified(bytes(cpu.unsigned_report(chip, bytes(64))))
    assert [check for check in rules.check(claims) if not check.passed] == []


def test_the_floors_refuse_real_firmware_from_before_the_bulletins(vectors):
    floors = load(text_of("snp")).snp.minimum_tcb
    for name, accepted in [("turin-v5", True), ("genoa-v3", False), ("milan-v2", False)]:
        claims = snp.parse_unverified((vectors / "snp" / name / "report.bin").read_bytes(), "milan")
        assert floors[claims.product].check(claims).passed is accepted


def mistyped(lines):
    """Each name with a letter lost or in capitals, each heading lost, and each key misplaced."""
    headings = [at for at, line in enumerate(lines) if line.startswith("[")]
    for at, line in enumerate(lines):
        for name in re.finditer(r"\w+(?= = )|(?<=[\[.])[a-z]\w+(?=[\].])", line):
            for typo in name[0][:-1], name[0].title():
                changed = line[: name.start()] + typo + line[name.end() :]
                yield [*lines[:at], changed, *lines[at + 1 :]]
        others = lines[:at] + lines[at + 1 :]
        if at in headings:
            yield others
        elif re.fullmatch(r"\w+ = .*[^\[]", line):
            for place in [0, *(heading + (heading < at) for heading in headings)]:
                yield [*others[:place], line, *others[place:]]


@each_platform
def test_a_mistyped_name_or_a_misplaced_line_never_changes_a_policy(platform):
    text = re.sub(r"(?m)^# (\w+ = )", r"\1", text_of(platform))
    lines = [line for line in text.splitlines() if line and not line.startswith("#")]
    intended, refused = load(text), 0
    for variant in mistyped(lines):
        try:
            assert load("\n".join(variant)) == intended, set(variant) ^ set(lines)
        except ValueError:
            refused += 1
    assert refused > len(lines)
