import json
import re
import socket
import subprocess
import sys
from datetime import UTC, datetime

import httpx2
import pytest

from keyturn.attester.hardware import obstacles
from keyturn.cli.common import seconds
from keyturn.client.http import appliance_url, reaching
from keyturn.client.verification import load_policy, verify_live
from keyturn.errors import InputError, Unreachable
from keyturn_attestation.claims import Manifest
from keyturn_attestation.simulate import release
from tests.support.appliance import Home, free_port, simulator


@pytest.fixture
def machine(home):
    return Home(home)


def test_help_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "keyturn", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = set(re.findall(r"\| +(\w+)", done.stderr))
    assert "typer" in loaded and "--install-completion" in done.stdout
    assert not loaded & {"torch", "vllm", "flask", "httpx2", "cryptography", "jwt"}


def test_tenants_names_complete(appliance, token):
    words = {"COMP_WORDS": "keyturn tenant token regu", "COMP_CWORD": "3"}
    assert appliance.tenants.run(_KEYTURN_COMPLETE="complete_bash", **words).stdout == "regular\n"


def test_serve_needs_hardware_or_simulate(machine):
    if not obstacles():
        pytest.skip("this machine has the hardware, and would contact its vendors")
    machine.run("operator", "init")
    refusal = machine.run("serve", status=1).stderr
    assert "refusing to serve" in refusal and obstacles()[0] in refusal and "--simulate" in refusal


def test_init_overwrites_nothing(machine):
    first = machine.json("operator", "init")
    assert (machine.path / "operator.key").stat().st_mode & 0o777 == 0o600
    assert "exists already" in machine.run("operator", "init", status=2).stderr
    (machine.path / "appliance.toml").unlink()
    assert machine.json("operator", "init")["operator"] == first["operator"]


def test_serve_needs_no_operator_key_and_one_home_serves_once(make_appliance):
    appliance = make_appliance()
    invite = appliance.invite("acme")
    (appliance.home.path / "operator.key").unlink()
    appliance.start().run_onboard("acme", invite)
    second = appliance.home.run("serve", "--simulate", "--port", 0, status=1)
    assert "another appliance is running" in second.stderr


def test_a_rotated_cache_is_stated_and_must_be_named(appliance, make_appliance, tmp_path):
    def verify(target, policy, status):
        return target.tenants.json("verify", target.url, "--policy", policy, status=status)

    assert verify(appliance, appliance.policy, 0)["claims"]["statement"]["cache_mode"] == "sealed"
    weaker = make_appliance()
    weaker.set_cache_mode("rotated")
    weaker.start()
    assert verify(weaker, weaker.policy, 0)["claims"]["statement"]["cache_mode"] == "rotated"
    (silent := tmp_path / "silent.toml").write_text(
        re.sub("cache_modes = .*", "", weaker.policy.read_text())
    )
    assert verify(weaker, silent, 1)["reasons"] == ["cache mode: expected sealed, found rotated"]


def spoil_settings(appliance):
    with (appliance.home.path / "appliance.toml").open("a") as settings:
        settings.write("trust_remote_code = true\n")


def spoil_state(appliance):
    (appliance.home.path / "state").mkdir()
    (appliance.home.path / "state" / "appliance.db").write_text("not a database" * 100)


def redirected_model(appliance):
    config = '{"architectures": ["LlamaForCausalLM"], "configuration_files": ["config.4.0.json"]}'
    (appliance.model / "config.json").write_text(config)


def other_architecture(appliance):
    (appliance.model / "config.json").write_text('{"architectures": ["DeepseekV32ForCausalLM"]}')


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (spoil_settings, "engine.trust_remote_code: unknown key"),
        (lambda a: a.set_cache_mode("off"), "cache_mode: Input should be 'sealed' or 'rotated'"),
        (spoil_state, "not a database"),
        (redirected_model, "has `configuration_files`, which could load another model"),
        (other_architecture, "DeepseekV32ForCausalLM, could bypass the protected cache"),
        (lambda a: (a.model / "model.safetensors").unlink(), "no safetensors weights"),
        (lambda a: socket.create_server(("127.0.0.1", a.port)), "Address already in use"),
    ],
)
def test_serve_says_why_it_cannot_start(make_appliance, spoil, cause):
    appliance = make_appliance()
    _held = spoil(appliance)
    assert appliance.launch().wait(60) in (1, 2)
    assert cause in appliance.log and "Traceback" not in appliance.log


def test_verify_reports_saves_and_checks_offline(appliance, machine, tmp_path):
    saved, policy = tmp_path / "evidence.json", ("--policy", appliance.policy)
    report = machine.run("verify", appliance.url, *policy, "--save", saved).stdout
    assert "ok    tls key" in report and "Accepted: m on SIMULATED hardware." in report
    live = machine.json("verify", f"{appliance.url}/v1/", *policy, "--save", saved)
    offline = machine.json("verify", saved, *policy, "--at", datetime.now(UTC).isoformat())
    assert (offline["accepted"], offline["reasons"]) == (True, [])
    assert offline["claims"] == live["claims"] and live["claims"]["simulated"]

    late = machine.json("verify", saved, *policy, "--at", "2101-01-01T00:00Z", status=1)
    assert not late["accepted"] and "found 2101-01-01" in late["reasons"][0]
    machine.run("verify", appliance.url, *policy, "--save", appliance.policy, status=2)
    assert "images" in appliance.policy.read_text()


def test_verify_names_what_failed(appliance, machine, tmp_path):
    wrong = tmp_path / "wrong.toml"
    wrong.write_text(re.sub(r'images = \[".', 'images = ["0', appliance.policy.read_text()))
    report = machine.run("verify", appliance.url, "--policy", wrong, status=1).stdout
    assert re.search("FAIL  image +expected 0.*, found ", report) and "Accepted" not in report
    nobody = machine.json("verify", f"https://127.0.0.1:{free_port()}", "--policy", wrong, status=1)
    assert (nobody["accepted"], nobody["claims"]) == (False, {})


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["token", "nobody"], "no key file"),
        (["token", "../regular"], "a tenant's name is"),
        (["token", "regular", "--user", ""], "a user's name is"),
        (["token", "regular", "--ttl", "30"], "no duration"),
        (["revoke", "regular"], "exactly one of"),
        (["revoke", "regular", "--all", "--user", "ann"], "exactly one of"),
        (["revoke", "regular", "a.b.c"], "neither a token of regular"),
        (["release", "regular", "--policy", "absent.toml"], "cannot read"),
        (["erase", "nobody"], "no key file"),
        (["agent", "regular", "nobody"], "no key file"),
    ],
)
def test_wrong_usage(appliance, token, arguments, cause):
    done = appliance.tenants.run("tenant", *arguments, status=2)
    assert cause in done.stderr and done.stdout == ""


def test_key_files_as_copied_and_damaged(appliance, token, machine):
    text = (appliance.tenants.path / "tenants" / "regular.key").read_text()
    (copy := machine.path / "tenants" / "copy.key").parent.mkdir(parents=True)
    copy.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert appliance.outcome(machine.token("copy")) == "ok"

    fields = json.loads(text)
    for damaged in (text[:-20], json.dumps(fields | {"identity": fields["releaser"]})):
        copy.write_text(damaged)
        error = machine.run("tenant", "token", "copy", status=2).stderr
        assert str(copy) in error and fields["releaser"] not in error


def test_a_failure_without_text_is_named_by_its_kind():
    with pytest.raises(Unreachable, match=r"https://a: ReadTimeout$"), reaching("https://a"):
        raise httpx2.ReadTimeout("")


def test_durations_and_urls():
    assert [seconds(text) for text in ("90s", "1.5h", " 30 D")] == [90, 5400, 2_592_000]
    assert appliance_url(" HTTPS://Example.org:443/v1/ ") == "https://example.org"
    assert appliance_url("https://[::1]:8443") == "https://[::1]:8443"
    for bad in ("0s", "-1d", "1e9d", "999y", ""):
        with pytest.raises(InputError):
            seconds(bad)
    for bad in ("http://a", "a:1", "https://", "https://a/b", "https://u:p@a", "https://a:99999"):
        with pytest.raises(InputError):
            appliance_url(bad)


@pytest.mark.parametrize("proxy", ["socks://127.0.0.1:1", "http://127.0.0.1:80a"])
def test_a_bad_proxy_variable_is_named(appliance, machine, proxy):
    arguments = "verify", appliance.url, "--policy", appliance.policy
    assert "HTTPS_PROXY" in machine.run(*arguments, status=2, https_proxy=proxy).stderr


def test_the_settings_can_publish_a_release_manifest_and_no_other_file(make_appliance):
    appliance = make_appliance()
    home, image = appliance.home.path, {"measurement": "5" * 96}
    manifest = Manifest(format="keyturn-release", version=1, release="7", images=[image])
    signed = release.sign(manifest, simulator().release_key)
    settings = home / "appliance.toml"
    settings.write_text(f'release = "mine.json"\n{settings.read_text()}')
    (home / "mine.json.sigstore.json").write_bytes(signed.bundle)
    (home / "mine.json").symlink_to("operator.key")
    assert appliance.launch().wait(60) == 2 and "manifest is malformed" in appliance.log

    (home / "mine.json").unlink()
    (home / "mine.json").write_bytes(signed.manifest)
    verdict = verify_live(appliance.start().url, load_policy(appliance.policy))
    assert verdict.accepted and verdict.evidence.release == signed


@pytest.mark.parametrize("command", [("tenant", "token", "acme"), ("operator", "invite", "acme")])
def test_a_key_out_of_reach_is_not_called_missing(keyturn, tmp_path, monkeypatch, command):
    monkeypatch.setenv("KEYTURN_HOME", str(home := tmp_path / "elsewhere"))
    assert "there is no" in keyturn(*command, status=2)
    home.symlink_to(home)
    assert "cannot read" in keyturn(*command, status=2)
