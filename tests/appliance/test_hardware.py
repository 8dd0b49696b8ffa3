"""Starting on real hardware, as stand-ins for its devices and vendors play it."""
# ruff: noqa: F811

import re

import pynvml
import pytest

from keyturn.attester import hardware
from keyturn.client import verification
from keyturn.errors import KeyturnError
from keyturn.files import read_toml
from keyturn.settings import Settings
from keyturn_attestation.collect.collateral import Collateral
from keyturn_attestation.errors import CollectionFailed
from keyturn_attestation.model_digest import model_digest
from keyturn_attestation.simulate import cpu, gpu
from keyturn_policies.release import ReleasePolicy
from tests.support import azure
from tests.support.appliance import HOOKS, eventually
from tests.support.vendors import SERVICES, clock, make_board, vendors  # noqa: F401

CPU_VENDOR = {"snp": {"amd_kds"}, "azure": {"amd_kds"}, "tdx": {"intel_pcs", "intel_root_crl"}}


@pytest.fixture
def start(vendors, monkeypatch):
    monkeypatch.setattr(Collateral, "keep_fresh", lambda collateral: start.renewing.append(True))

    def start(**options):
        settings = Settings.model_construct(collateral=vendors.settings())
        return hardware.start(settings, **options)

    start.renewing = []
    return start


@pytest.mark.parametrize("platform", CPU_VENDOR)
def test_a_verified_machine_gets_ready_and_asks_only_its_own_vendors(
    make_board, vendors, start, home, platform
):
    board = make_board(platform)
    assert hardware.obstacles() == [] and not board.nvml.ready and not vendors.asked
    assert start().cpu_evidence(bytes(64)).platform == platform
    assert board.nvml.ready and eventually(lambda: start.renewing)
    asked = {service for service, _ in vendors.asked}
    assert asked == {"nvidia_rim", "nvidia_ocsp", *CPU_VENDOR[platform]}
    assert len(list((home / "collateral").iterdir())) == len(vendors.asked)


def test_the_images_attester_verifies_but_leaves_the_ready_state_alone(make_board, start):
    board = make_board("snp")
    assert start(set_ready=False).cpu_evidence(bytes(64)) and not board.nvml.ready
    board.nvml.state["devToolsMode"] = 1
    with pytest.raises(CollectionFailed, match="developer tools"):
        start(set_ready=False)


@pytest.mark.parametrize(
    "lack", ["no confidential VM", "no NVIDIA GPU", "not in confidential mode"]
)
def test_without_the_hardware_no_vendor_is_asked(make_board, vendors, start, lack):
    board = make_board(None if "VM" in lack else "snp")
    if "GPU" in lack:
        (board.root / "dev/nvidiactl").unlink()
    board.nvml.state["ccFeature"] = int("mode" not in lack)
    [obstacle] = hardware.obstacles()
    with pytest.raises(KeyturnError, match=lack):
        start()
    assert lack in obstacle and not vendors.asked and not board.nvml.ready


DEVELOPER_TOOLS, REVOKED = "gpu mode: expected developer tools off", "gpu revocation: .*revoked"
FAULTS = {
    DEVELOPER_TOOLS: lambda nvml, _: nvml.state.update(devToolsMode=1),
    "gpu mode: expected encrypted links": lambda nvml, _: nvml.state.update(multiGpuMode=1),
    "gpu mode: .*protected PCIe": lambda nvml, _: nvml.report_options.update(fields={21: b"\xaa"}),
    "gpu report: GPU 1: an untrusted root": lambda nvml, _: nvml.gpus.append(gpu.create()),
    "gpu measurements: measurements 7 differ": lambda nvml, _: nvml.report_options.update(
        measurements=gpu.MEASUREMENTS | {7: bytes(48)}
    ),
    REVOKED: lambda nvml, at: at.revoked.append(nvml.gpus[0].chain[1]),
    "driver revocation: .*revoked": lambda _, at: at.revoked.append(at.simulator.rim.chain[0]),
}


@pytest.mark.parametrize("was_ready", [False, True])
@pytest.mark.parametrize("reason", FAULTS)
def test_a_failing_gpu_ends_up_not_ready(make_board, vendors, start, reason, was_ready):
    library = make_board("snp").nvml
    library.ready_file.write_text("yes" if was_ready else "no")
    FAULTS[reason](library, vendors)
    with pytest.raises(CollectionFailed, match=reason):
        start()
    assert not library.ready and not start.renewing


def test_a_replayed_gpu_report_is_refused(make_board, start, monkeypatch):
    library, honest = make_board("snp").nvml, gpu.report
    monkeypatch.setattr(gpu, "report", lambda signer, nonce: honest(signer, bytes(32)))
    with pytest.raises(CollectionFailed, match="gpu binding"):
        start()
    assert not library.ready


@pytest.mark.parametrize("was_ready", [False, True])
def test_an_outage_refuses_but_does_not_cost_a_reboot(make_board, vendors, start, was_ready):
    library = make_board("snp").nvml
    library.ready_file.write_text("yes" if was_ready else "no")
    vendors.broken = dict.fromkeys(SERVICES, (503, {}, b""))
    with pytest.raises(CollectionFailed, match=r"gpu collateral: .*503.*cpu collateral: .*503"):
        start()
    assert library.ready == was_ready
    vendors.broken = {}
    start()
    assert library.ready


def test_a_failing_cpu_refuses_before_the_gpu_is_ready(make_board, vendors, start):
    library = make_board("snp").nvml
    vendors.revoked.append(vendors.simulator.cpu.chain[1])
    with pytest.raises(CollectionFailed, match="cpu revocation"):
        start()
    assert not library.ready


def test_a_ready_state_that_cannot_be_set_is_explained(make_board, start):
    errors = make_board("snp").nvml.errors
    errors["nvmlSystemSetConfComputeGpusReadyState"] = pynvml.NVML_ERROR_NO_PERMISSION
    with pytest.raises(CollectionFailed, match=r"Insufficient Permissions.*needs root"):
        start()


def serve(appliance, board, vendors):
    config = appliance.home.path / "appliance.toml"
    config.write_text(f'host = "127.0.0.1"\n{config.read_text()}{vendors.toml()}')
    board.save(appliance.folder)
    appliance.process = appliance.home.spawn(
        *("serve", "--port", appliance.port),
        log=appliance.log_file,
        KEYTURN_TEST_PATCHES="stub_engine,stand_in_devices",
        PYTHONPATH=str(HOOKS),
        TMPDIR=str(appliance.temporary),
    )
    return read_toml(config, Settings)


@pytest.mark.parametrize("platform", CPU_VENDOR)
def test_a_tenant_accepts_the_real_command(
    make_board, make_appliance, vendors, monkeypatch, platform
):
    board, appliance = make_board(platform), make_appliance()
    settings = serve(appliance, board, vendors)
    appliance.wait_until_healthy()
    floor = {"minimum_tcb": {"genoa": cpu.TCB}}
    paravisor = {"accept_guest_state": True, "minimum_guest_svn": 10}
    image, rules = {
        "snp": (cpu.MEASUREMENT.hex(), floor | {"accept_host_acpi": True}),
        "tdx": (board.intel.registers, {"minimum_evaluation": 20}),
        "azure": (dict.fromkeys(azure.IMAGE, "00" * 32), floor | paravisor),
    }[platform]
    pins = {"models": [model_digest(appliance.model)], "operators": [settings.operator]}
    policy = ReleasePolicy.model_validate(pins | {"images": [image], platform: rules})

    assert "an untrusted root" in verification.verify_live(appliance.url, policy).reasons[0]
    monkeypatch.setattr(verification, "vendor_roots", lambda: board.roots)
    vendors.asked.clear()
    verdict = verification.verify_live(appliance.url, policy)
    assert verdict.accepted and all(check.passed for check in verdict.checks), verdict.reasons
    assert verdict.claims.cpu.platform == platform and not verdict.claims.simulated
    assert board.nvml.ready and not vendors.asked and "SIMULATED" not in appliance.log


@pytest.mark.parametrize("reason", [DEVELOPER_TOOLS, REVOKED])
def test_the_real_command_refuses_a_failing_gpu(make_board, make_appliance, vendors, reason):
    board, appliance = make_board("snp"), make_appliance()
    board.nvml.ready_file.write_text("yes")
    FAULTS[reason](board.nvml, vendors)
    serve(appliance, board, vendors)
    assert appliance.process.wait(60) == 1
    assert re.search(reason, appliance.log) and "Traceback" not in appliance.log
    assert not board.nvml.ready and not appliance.pids("engine")
