"""`keyturn evidence` gives each public vector its listed verdict, for its listed reason."""

import json
import re
import shlex

import pytest
from typer.testing import CliRunner

from keyturn.cli import app
from keyturn.errors import InputError

RIMS = "--driver-rim {d}/driver-rim.xml --vbios-rim {d}/vbios-rim.xml"
DEVICE_OCSP = " ".join(f"--ocsp nvidia/ocsp/device-l{level}.der" for level in (2, 3, 4))
RIM_OCSP = " ".join(
    f"--ocsp nvidia/ocsp/{name}.der"
    for name in ("rim-l2", "rim-l3", "driver-rim-l4", "vbios-rim-l4")
)
SIGNER = (
    "--issuer https://token.actions.githubusercontent.com --identity https://github.com/StogasAI/"
    "gateway/.github/workflows/gateway-igvm-release.yml@refs/tags/v0.0.1"
)


def gpu(name, at, options=""):
    command = "nvidia {d}/report.bin --chain {d}/chain.pem --nonce @{d}/nonce.hex " + options
    return f"{command} --at {at}".format(d=f"nvidia/{name}")


def snp(name, at="2026-07-01", options=""):
    leaf = "vlek" if "vlek" in name else "vcek"
    return f"snp snp/{name}/report.bin --cert snp/{name}/{leaf}.der --at {at} {options}"


def tdx(name, at, options=""):
    return f"tdx tdx/{name}/quote.bin --collateral tdx/{name}/collateral.json --at {at} {options}"


# Each command, and a pattern for each reason that it must give.
CASES = {
    gpu("h100-550", "2025-08-21T12:00", RIMS): [],
    gpu("h100-550", "2025-08-21T12:00", f"{RIMS} {DEVICE_OCSP}"): [],
    gpu("h100-550", "2025-10-24T12:00", f"{RIMS} {RIM_OCSP}"): [],
    gpu("h100-550", "2025-10-24T12:00", f"{RIMS} {DEVICE_OCSP}"): ["gpu revocation: .*expired"],
    gpu("h100-550", "2026-03-01", RIMS): ["vbios rim: .*expired.*2026-02-22"],
    gpu("h100-550-other-driver-rim", "2025-08-21T12:00", RIMS): [
        "driver rim: .*expected 550.90.07, found 550.144.03",
        "gpu measurements: measurements 7, 22, 31, 39, 40 differ",
    ],
    gpu("h100-535-no-fwid", "2024-06-01", "--vbios-rim {d}/vbios-rim.xml"): [
        "driver rim: .*missing"
    ],
    gpu("h100-580-trailing-byte", "2025-12-01"): ["gpu report: .*unsigned data"],
    gpu("gb100-575", "2025-12-01"): ["driver rim: .*missing", "vbios rim: .*missing"],
    snp("genoa-v3"): [],
    snp("turin-v5"): [],
    snp("milan-v2"): [],
    snp("milan-v2", options="--crl snp/crl/milan.der"): [],
    snp("milan-v2", "2026-09-01", "--crl snp/crl/milan.der"): ["cpu revocation: .*expired"],
    snp("milan-v2", options=f"--report-data {'00' * 64}"): ["cpu binding"],
    snp("milan-v2-debug"): ["debugging: expected off, found allowed"],
    snp("milan-v3-vlek", "2025-06-01"): ["privilege level: expected VMPL 0, found VMPL 1"],
    snp("milan-v3-vlek", "2025-06-01", "--vmpl 1"): [],
    snp("milan-v3-vlek", "2025-12-11", "--vmpl 1"): ["cpu report: .*expired"],
    tdx("v4-uptodate", "2025-07-01"): [],
    tdx("v4-uptodate", "2025-08-01"): ["cpu report: .*expired"],
    tdx("v5-uptodate", "2026-04-01"): [],
    tdx("v4-debug", "2026-04-01"): ["debug"],
    tdx("v4-old-tcb", "2026-11-01"): ["expected UpToDate, found OutOfDate .*INTEL-SA-01192"],
    tdx("v4-no-tcb-level", "2025-07-01"): ["no TCB level matches"],
    tdx(
        "v4-ccel",
        "2025-11-01",
        "--event-log tdx/v4-ccel/ccel.bin --report-data @tdx/v4-ccel/nonce.hex",
    ): [],
    tdx("v5-uptodate", "2026-04-01", "--event-log tdx/v4-ccel/ccel.bin"): ["event log: rtmr0"],
    "azure tpm/azure-snp-vtpm.json --nonce-text challenge --at 2026-07-01": [],
    "azure tpm/azure-snp-vtpm.json --nonce 00 --at 2026-07-01": ["cpu binding"],
    f"sigstore sigstore/artifact.json --bundle sigstore/bundle.sigstore.json {SIGNER}": [],
    f"sigstore sigstore/artifact.json --bundle sigstore/bundle.sigstore.json {SIGNER}0": [
        "another signer"
    ],
}


@pytest.fixture
def run(vectors, monkeypatch):
    monkeypatch.chdir(vectors)

    def run(command):
        words = [
            (vectors / word[1:]).read_text() if word[0] == "@" else word
            for word in shlex.split(command)
        ]
        done = CliRunner().invoke(app, ["evidence", *words, "--json"], catch_exceptions=False)
        result = json.loads(done.stdout)
        assert done.exit_code == (0 if result["accepted"] else 1)
        return result

    return run


@pytest.mark.parametrize("command", CASES, ids=lambda command: command.split()[1])
def test_listed_verdict(run, command):
    result, patterns = run(command), CASES[command]
    assert result["accepted"] == (not patterns)
    for reason, pattern in zip(result["reasons"], patterns, strict=True):
        assert re.search(pattern, reason)


def test_revocation_data_that_was_not_given_is_unchecked(run):
    assert "cpu revocation" in run(snp("milan-v2"))["unchecked"]
    given = run(snp("milan-v2", options="--crl snp/crl/milan.der"))
    assert "cpu revocation" not in given["unchecked"]
    some = run(gpu("h100-550", "2025-08-21T12:00", f"{RIMS} {DEVICE_OCSP}"))
    assert some["unchecked"] == ["driver revocation", "vbios revocation"]


def test_a_policy_table_replaces_the_default_rules(run, tmp_path):
    def reasons(table):
        (tmp_path / "rules.toml").write_text(table)
        return run(snp("milan-v3-vlek", "2025-06-01", f"--policy {tmp_path}/rules.toml"))["reasons"]

    allowing = '[snp]\nvmpl = 1\nsigners = ["vlek"]\n'
    assert reasons(allowing) == []
    assert reasons("[snp]\nvmpl = 1") == ["signing key: expected vcek, found vlek"]
    floor = "minimum_tcb.milan = {bootloader = 4, tee = 0, snp = 24, microcode = 218}"
    assert reasons(allowing + floor) == [
        "cpu firmware: reported microcode: expected 218 or more, found 217"
    ]
    with pytest.raises(InputError, match=r"no table \[snp\]"):
        reasons("[tdx]")
    with pytest.raises(InputError, match="gpus: unknown key"):
        reasons(allowing + "[gpus]")


@pytest.mark.parametrize("content", [b"", b"\xff" * 1184, b"-----BEGIN CERTIFICATE-----\n", b"[]"])
@pytest.mark.parametrize("command", [c for c, reasons in CASES.items() if not reasons][1::3])
def test_any_file_may_be_garbage(run, tmp_path, command, content):
    (tmp_path / "garbage").write_bytes(content)
    for file in re.findall(r" (\w+/\S+)", command):
        try:
            assert not run(command.replace(f" {file}", f" {tmp_path}/garbage"))["accepted"], file
        except InputError as error:
            assert "garbage" in str(error)


def test_a_nonce_as_people_type_it(run, vectors):
    command, nonce = next(iter(CASES)), (vectors / "nvidia/h100-550/nonce.hex").read_text().strip()
    assert run(re.sub(r"@\S+", f"' 0X{nonce.upper()} '", command))["accepted"]
    assert "gpu binding" in run(re.sub(r"@\S+", "00" * 32, command))["reasons"][0]
    for mistyped in (nonce[1:], nonce[2:], "zz" * 32):
        with pytest.raises(InputError, match="--nonce takes"):
            run(re.sub(r"@\S+", mistyped, command))
