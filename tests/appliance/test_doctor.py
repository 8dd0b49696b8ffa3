"""`keyturn doctor`, and `keyturn collateral` for an appliance with no route to the vendors."""
# ruff: noqa: F811

import json
import socket
import sys

import pytest

from keyturn_attestation.collect import devices
from tests.support.vendors import clock, make_board, vendors  # noqa: F401


@pytest.fixture
def configure(keyturn, home, vendors):
    keyturn("operator", "init", "--model", "some/model")
    config = home / "appliance.toml"
    plain = config.read_text()

    def write(**changes):
        config.write_text(plain + vendors.toml(**changes))
        return config

    write()
    return write


def failures(keyturn, *arguments):
    result = json.loads(keyturn("doctor", "--json", *arguments, status=1))
    assert result["ready"] is False
    return {each["name"]: each["detail"] for each in result["checks"] if each["passed"] is False}


def test_a_plain_machine_hears_what_it_lacks_with_no_network(keyturn, monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "ROOT", tmp_path)
    monkeypatch.setattr(socket, "socket", lambda *_: pytest.fail("it opened a socket"))
    for package in ("pynvml", "torch", "vllm"):
        monkeypatch.setitem(sys.modules, package, None)
    lacking = failures(keyturn)
    assert list(lacking) == ["confidential vm", "nvidia driver", "appliance extra", "settings"]
    assert "keyturn operator init" in lacking["settings"]
    lines = keyturn("doctor", status=1).splitlines()
    assert lines[0].startswith("FAIL  confidential vm") and "--simulate" in lines[-1]


@pytest.mark.parametrize("platform", ["snp", "tdx", "azure"])
def test_a_good_machine_is_verified_and_left_not_ready(keyturn, configure, make_board, platform):
    board = make_board(platform)
    result = json.loads(keyturn("doctor", "--json"))
    names = {each["name"] for each in result["checks"] if each["passed"]}
    assert result["ready"] and not board.nvml.ready
    assert names >= {"gpu measurements", "gpu revocation", "cpu collateral", "cpu binding"}
    assert keyturn("doctor").endswith("This machine can serve.\n")


def test_a_failing_gpu_is_named_and_left_ready(keyturn, configure, make_board, vendors):
    library = make_board("snp").nvml
    library.ready_file.write_text("yes")
    library.state["devToolsMode"] = 1
    vendors.revoked.append(library.gpus[0].chain[2])
    lacking = failures(keyturn)
    assert list(lacking) == ["developer tools", "gpu revocation", "gpu mode"]
    assert "--set-cc-mode=on" in lacking["developer tools"] and library.ready


def test_bad_settings_are_a_line_and_no_vendor_is_asked(keyturn, configure, make_board, vendors):
    make_board("snp")
    config = configure()
    other = config.with_name("other.toml")
    other.write_text(config.read_text() + 'amd = "x"\n')
    assert "collateral.amd: unknown key" in failures(keyturn, "--config", other)["settings"]
    assert not vendors.asked


@pytest.mark.parametrize("platform", ["snp", "tdx", "azure"])
def test_one_trip_fills_a_folder(keyturn, configure, make_board, vendors, clock, home, platform):
    make_board(platform)
    config, folder = configure(folder="offline"), home / "offline"
    lacking = failures(keyturn)
    assert list(lacking) == ["gpu collateral", "cpu collateral"] and not vendors.asked
    assert f"{folder}/NV_GPU_DRIVER_GH100_580.95.05.xml is missing" in lacking["gpu collateral"]
    fill = "collateral", home / "collateral/needs.json", folder, "--config", config
    keyturn(*fill)
    keyturn("doctor")

    clock.ahead += 25 * 3600
    assert "has expired" in failures(keyturn)["gpu collateral"]
    keyturn(*fill)
    keyturn("doctor")

    clock.ahead += 2 * 3600
    vendors.broken["nvidia_ocsp"] = (503, {}, b"")
    assert "503" in keyturn(*fill, status=1)


def test_a_file_of_needs_must_be_one(keyturn, configure, tmp_path):
    needs, rest = tmp_path / "needs.json", (tmp_path / "folder", "--config", configure())
    assert "cannot read" in keyturn("collateral", needs, *rest, status=2)
    needs.write_text('{"parts": [{"report": "AAAA", "chain": []}]}')
    assert "unusable report" in keyturn("collateral", needs, *rest, status=1)
