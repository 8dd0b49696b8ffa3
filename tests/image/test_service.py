"""One machine's life: a boot, a reboot and an upgrade. The tests follow each other."""

import json
from contextlib import closing
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from keyturn.image.measure import pcrs
from keyturn_attestation.simulate.pki import p384
from tests.support import adapters
from tests.support.appliance import eventually
from tests.support.machine import Machine, build_image

pytestmark = [pytest.mark.image, pytest.mark.timeout(3600)]

MARKER = "heliotrope-marmalade"
TENANT = "acme-lighthouses"
PARTS = "attester", "engine", "gateway"


@pytest.fixture(scope="module")
def machine(tmp_path_factory, tiny_llama, built):
    with closing(Machine(tmp_path_factory.mktemp("machine"), tiny_llama, built)) as made:
        yield made.start()


@pytest.fixture(scope="module")
def token(machine):
    token = machine.onboard(TENANT)
    machine.tenants.spawn("tenant", "agent", TENANT, log=machine.folder / "agent.log")
    return token


@pytest.fixture(scope="module")
def second(builds):
    """It also reports on itself, as there is no other way to look inside."""
    inspection = Path(__file__).with_name("inspection")
    return build_image(builds / "second", "--release", "99", "--extra-tree", inspection)


def complete(machine, token, **fields):
    response = machine.post(token, prompt=f"{MARKER} " * 3, max_tokens=4, temperature=0, **fields)
    assert response.status_code == 200, response.text
    return response.json()


def restored(machine, token):
    eventually(lambda: machine.outcome(token) == "ok", 600)
    (tenant,) = machine.operator("tenants")["tenants"]
    assert tenant["name"] == TENANT
    return used(machine)


def used(machine):
    return machine.tenants.json("tenant", "usage", TENANT, "--from", "yesterday")["total"]


def test_a_tenant_verifies_the_predicted_pcrs(machine):
    claims = machine.verdict(machine.policy)["claims"]
    assert pcrs(machine.build).items() <= claims["cpu"]["registers"].items()
    assert {name: claims["statement"][name] for name in ("model", "operator", "settings")} == {
        name: machine.pins[name] for name in ("model", "operator", "settings")
    }
    print(f"boot: {machine.boot_seconds} s")


def test_no_policy_for_real_hardware_accepts_it(machine):
    text, real = machine.policy.read_text(), machine.folder / "real.toml"
    real.write_text(text[: text.index("[simulated]")] + text[text.index("[[images]]") :])
    assert "root" in " ".join(machine.verdict(real, status=1)["reasons"])


def test_it_serves_the_model_and_an_adapter(machine, token):
    upload = adapters.upload()
    (folder := machine.folder / "adapter").mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(upload.config))
    (folder / "adapter_model.safetensors").write_bytes(upload.weights)
    machine.tenants.run("tenant", "adapter", "add", TENANT, "terse", folder)

    machine.answer = complete(machine, token)
    assert machine.answer["usage"]["completion_tokens"] == 4
    assert complete(machine, token)["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
    assert complete(machine, token, model="terse")["usage"]["completion_tokens"] == 4
    # The engine's user has written the adapter, and the gateway's reads it.
    machine.operator("backup", backup := machine.folder / "backup")
    assert backup.stat().st_size > len(upload.weights) and b"adapters/" in backup.read_bytes()


def test_the_agent_restores_service_after_a_reboot(machine, token):
    before = used(machine)
    machine.restart()
    assert restored(machine, token)["requests"] == before["requests"] + 1
    assert complete(machine, token)["choices"] == machine.answer["choices"]


def test_and_after_an_upgrade_that_the_tenant_approved(machine, token, second):
    (key := machine.folder / "maker.key").write_bytes(
        p384().private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    )
    machine.home.run("image", "release", second.folder, "--key", key, "--simulated")
    (former := machine.folder / "former.toml").write_text(machine.policy.read_text())
    machine.tenants.run(
        "policy", "add", machine.policy, "--manifest", second.folder / "release.json"
    )

    before = used(machine)
    machine.stop()
    machine.pack(second)
    machine.start()
    assert restored(machine, token)["requests"] == before["requests"] + 1
    assert complete(machine, token)["choices"] == machine.answer["choices"]
    assert complete(machine, token, model="terse")["usage"]["completion_tokens"] == 4
    (reason,) = machine.verdict(former, status=1)["reasons"]
    assert "pcr11" in reason


def test_each_part_is_confined_where_root_is_not(machine):
    facts = machine.inspected()
    root = facts.pop("root")
    assert len({part["uid"] for part in facts.values()} - {root["uid"]}) == len(PARTS)
    for name in ("capabilities", "whole_disk", "changes_settings"):
        assert root[name] and not any(part[name] for part in facts.values()), name
    assert all(part["filtered"] for part in facts.values()) and not root["filtered"]

    def those_with(name, value=True):
        return [who for who in PARTS if facts[who][name] == value]

    assert those_with("tpm") == those_with("interfaces", root["interfaces"]) == ["attester"]
    assert those_with("interfaces", ["lo"]) == ["engine", "gateway"]
    assert "attester" not in facts["engine"]["sockets"]
    assert facts["gateway"]["sockets"] == root["sockets"] == ["attester", "engine"]
    assert those_with("follows_links", ["/tmp"]) == list(PARTS)  # and so none on the host's disk


def test_nothing_written_can_be_run_but_the_engines_kernels(machine):
    facts = machine.inspected()
    runnable = {who: facts[who]["runs_from"] for who in facts}
    assert runnable == {who: [] for who in facts} | {"engine": ["/var/cache/kernels"]}
    assert not any(part["runs_from_memory"] for part in facts.values())
    assert facts["root"]["could_run_from_memory"]


def test_the_system_is_locked(machine):
    root = machine.inspected()["root"]
    assert "[confidentiality]" in root["lockdown"]
    assert root["has_module"] and not root["loads_module"]
    assert "dm_verity" in root["modules"] and not {"qemu_fw_cfg", "dmi_sysfs"} & {*root["modules"]}
    assert root["programs"] == ["mount"]  # which shows that the search works
    assert root["ports"] == [8443] and root["firewall"]
    assert (root["swaps"], root["set_id"], root["core_pattern"]) == ([], [], "")
    assert root["console_level"] == 0
    exposure = {unit: score for unit, score in root["exposure"].items() if "keyturn" in unit}
    print(root["exposure"])
    assert len(exposure) >= len(PARTS) and max(exposure.values()) <= 2.0


def test_no_prompt_is_on_the_disks_or_the_console(machine, token):
    machine.post(token, prompt=MARKER, max_tokens=MARKER)  # an error, too
    machine.stop()
    assert machine.disks_holding(MARKER) == []
    assert machine.disks_holding(TENANT) == [str(machine.disks.state)]
    assert str(machine.log_file) in machine.disks_holding("keyturn is serving")
