"""The collectors, against stand-ins for the kernel and for NVIDIA's library."""
# ruff: noqa: F811

import errno
import shutil
import struct
import sys

import pynvml
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keyturn_attestation.claims import GpuMode
from keyturn_attestation.collect import devices, tsm
from keyturn_attestation.collect.nvml import Nvml
from keyturn_attestation.errors import CollectionFailed
from keyturn_attestation.simulate import gpu
from keyturn_attestation.verify import snp, spdm, tdx
from tests.support import azure
from tests.support.appliance import simulator
from tests.support.devices import CCEL, REPORTS, certificate_table, pem
from tests.support.vendors import clock, make_board  # noqa: F401

pytestmark = pytest.mark.usefixtures("clock")

DATA, NONCE = bytes(range(64)), bytes(range(32))


def found():
    checks, usable = devices.survey()
    assert usable, checks
    return usable


def lacking():
    return {check.name: check.detail for check in devices.survey()[0] if check.passed is False}


@pytest.mark.parametrize("platform", ["snp", "tdx", "azure", None])
def test_the_platform_follows_from_the_devices(make_board, platform):
    assert devices.detect(make_board(platform).root) == platform
    assert list(lacking()) == ([] if platform else ["confidential vm"])


def test_an_ordinary_tpm_is_not_azures(make_board, tmp_path):
    root = make_board(None).root
    with azure.swtpm(tmp_path) as tpm:
        (root / "dev/tpmrm0").symlink_to(tpm.device)
        assert devices.detect(root) is None
        tpm.provision(simulator().cpu)
        assert devices.detect(root) == "azure"


def test_a_tpm_that_cannot_be_opened_matters_only_on_azure(make_board):
    root = make_board(None).root
    (root / "dev/tpmrm0").mkdir()
    assert list(lacking()) == ["confidential vm"]
    (root / "sys/class/dmi/id").mkdir(parents=True)
    (root / "sys/class/dmi/id/sys_vendor").write_text("Microsoft Corporation\n")
    assert "run as root" in lacking()["cpu reports"]


@pytest.mark.parametrize("floor", [0, 2])
def test_an_snp_report_has_the_data_and_the_lowest_vmpl(make_board, floor):
    kernel = make_board("snp").tsm
    kernel.floor = floor
    claims = snp.parse_unverified(found().cpu_report(DATA).report)
    assert (claims.report_data, claims.vmpl) == (DATA.hex(), floor)
    assert not kernel.requests


def test_a_user_who_cannot_make_a_request_uses_the_one_that_root_made(make_board):
    board = make_board("snp")
    board.tsm.mkdir("keyturn")
    board.tsm.mkdir_error = errno.EACCES
    assert "run as root" in lacking()["cpu reports"]
    (board.root / "sys/kernel/config/tsm/report/keyturn").mkdir()
    for data in (DATA, bytes(64)):
        assert snp.parse_unverified(found().cpu_report(data).report).report_data == data.hex()


def test_a_tdx_quote_and_its_log_lose_their_padding(make_board):
    board = make_board("tdx")
    evidence = found().cpu_report(DATA)
    assert DATA in evidence.quote and tdx.trim(evidence.quote + bytes(70)) == evidence.quote
    assert evidence.event_log == board.intel.event_log
    (board.root / CCEL).write_bytes(b"garbage")
    with pytest.raises(CollectionFailed, match="the CPU gave unusable evidence"):
        found().cpu_report(DATA)
    (board.root / CCEL).unlink()
    with pytest.raises(CollectionFailed, match="must keep an event log"):
        found().cpu_report(DATA)


@pytest.mark.parametrize("encode", [bytes, lambda der: pem([der])])
def test_only_the_leaf_is_taken_from_the_host(make_board, encode):
    vcek, ask, ark = simulator().cpu.chain
    kernel = make_board("snp").tsm
    kernel.table = certificate_table(ark=ark, ask=ask, vlek=ask, vcek=encode(vcek))
    assert found().cpu_report(DATA).chain == [vcek]
    kernel.table = certificate_table(ark=ark, ask=ask)
    assert found().cpu_report(DATA).chain == []


@given(st.data())
def test_a_damaged_table_gives_a_certificate_or_none(data):
    table = bytearray(certificate_table(ark=b"root", vcek=simulator().cpu.chain[0]))
    table[data.draw(st.integers(0, 80))] = data.draw(st.integers(0, 255))
    cut = bytes(table[: data.draw(st.sampled_from([0, 30, 60, 200, None]))])
    assert all(der in cut for der in tsm.host_certificate(cut, "vcek"))


def test_throttling_is_waited_out(make_board, clock):
    kernel = make_board("tdx").tsm
    kernel.read_errors = [errno.EBUSY, errno.EAGAIN, errno.EBUSY]
    assert DATA in found().cpu_report(DATA).quote
    assert clock.sleeps == [0.25, 0.5, 1]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"read_errors": [errno.EAGAIN] * 99}, "keeps throttling"),
        ({"read_errors": [errno.EIO]}, "quote service"),
        ({"read_errors": [errno.ENOTTY]}, "kernel's log"),
        ({"empty": True}, "empty report"),
        ({"intruder": True}, "another process"),
        ({"provider": "arm_cca_guest"}, "expected reports from sev_guest, found arm_cca_guest"),
        ({"edits": [(snp.VERSION, struct.pack("<I", 9))]}, "version 2 to 5"),
    ],
)
def test_a_failed_request_is_explained_and_removed(make_board, fault, message):
    kernel, usable = make_board("snp").tsm, found()
    vars(kernel).update(fault)
    with pytest.raises(CollectionFailed, match=message):
        usable.cpu_report(DATA)
    assert not kernel.requests


def test_the_survey_says_how_to_get_configfs(make_board):
    board = make_board("snp")
    for number, advice in {errno.EACCES: "run as root", errno.ENXIO: "modprobe"}.items():
        board.tsm.mkdir_error = number
        assert advice in lacking()["cpu reports"]
    shutil.rmtree(board.root / REPORTS)
    assert "mount -t configfs" in lacking()["cpu reports"]


def test_each_gpu_gives_its_own_exact_report_and_chain(make_board):
    library = make_board("snp").nvml
    library.gpus.append(gpu.create())
    reports = found().gpu_reports(NONCE)
    assert [bare.chain for bare in reports] == [signer.chain for signer in library.gpus]
    assert [spdm.parse_unverified(bare.report).nonce for bare in reports] == [NONCE] * 2


@pytest.mark.parametrize(
    ("state", "change"),
    [
        ({}, {}),
        ({"ccFeature": 0}, {"confidential": False}),
        ({"ccFeature": 2}, {"confidential": False}),
        ({"devToolsMode": 1}, {"developer_tools": True}),
        ({"environment": 1}, {"production": False}),
        ({"multiGpuMode": 1}, {"plain_links": True}),
        ({"multiGpuMode": 2}, {}),
        ({"multiGpuMode": 3}, {"plain_links": True}),
    ],
)
def test_the_mode_is_the_drivers(make_board, state, change):
    make_board("snp").nvml.state |= state
    assert Nvml().mode() == GpuMode(**simulator().gpu_mode().model_dump() | change)


def test_only_a_driver_without_multi_gpu_modes_may_leave_them_out(make_board):
    errors = make_board("snp").nvml.errors
    errors["nvmlSystemGetConfComputeSettings"] = pynvml.NVML_ERROR_FUNCTION_NOT_FOUND
    assert Nvml().mode() == simulator().gpu_mode()
    errors["nvmlSystemGetConfComputeSettings"] = pynvml.NVML_ERROR_UNKNOWN
    with pytest.raises(CollectionFailed, match="confidential state"):
        Nvml().mode()


@pytest.mark.parametrize(
    ("fault", "need", "detail"),
    [
        ({"errors": {"nvmlInitWithFlags": 9}}, "nvidia driver", "Driver Not Loaded"),
        ({"gpus": []}, "gpu", "found 0"),
        ({"architecture": 7, "name": "NVIDIA A100"}, "gpu", "found NVIDIA A100"),
        ({"state": {"ccFeature": 0}}, "confidential mode", "--set-cc-mode=on"),
    ],
)
def test_the_survey_names_what_the_gpu_lacks(make_board, fault, need, detail):
    vars(make_board("snp").nvml).update(fault)
    assert list(lacking()) == [need] and detail in lacking()[need]
    assert devices.survey()[1] is None


def test_without_the_library_the_survey_names_the_extra(make_board, monkeypatch):
    make_board("snp")
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert "`appliance` extra" in lacking()["nvidia driver"]


def test_a_lost_gpu_is_a_failure_to_collect(make_board):
    errors = make_board("snp").nvml.errors
    errors["nvmlDeviceGetConfComputeGpuAttestationReport"] = pynvml.NVML_ERROR_GPU_IS_LOST
    with pytest.raises(CollectionFailed, match=r"to give a report \(GPU is lost\)"):
        found().gpu_reports(NONCE)
