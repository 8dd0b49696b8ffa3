"""QEMU's command line for each kind of machine."""

from dataclasses import dataclass
from pathlib import Path

from keyturn.image.build import Build, Machine
from keyturn.image.disks import Disks
from keyturn.image.measure import direct
from keyturn.image.shape import Shape

QEMU = "qemu-system-x86_64"
GUEST_PORT = 8443
TPM, STOP = "tpm.sock", "stop.sock"


@dataclass(frozen=True)
class Vm:
    build: Build
    disks: Disks
    machine: Machine
    shape: Shape
    host: str
    port: int
    gpu: str | None = None  # its PCI address

    def arguments(self, folder: Path) -> list[str]:
        """`folder` is for sockets."""
        arguments = ["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"]
        # The console, and a port on which a line asks the guest to shut down.
        arguments += [
            "-serial",
            "stdio",
            "-serial",
            f"unix:{_value(folder / STOP)},server=on,wait=off",
        ]
        arguments += ["-smp", str(self.shape.cpus)]
        arguments += ["-m", f"{self.shape.memory_gib}G", "-bios", str(self.firmware)]
        arguments += self._emulated(folder / TPM) if self.machine == "emulated" else self._real()
        return arguments + self._disks() + self._network()

    @property
    def firmware(self) -> Path:
        return self.build.firmware(self.machine)

    @property
    def drives(self) -> list[Path]:
        return [
            *(self.build.disk, self.build.python),
            *(self.disks.settings, self.disks.model, self.disks.state),
        ]

    def _emulated(self, tpm_socket: Path) -> list[str]:
        return [
            *("-machine", "q35", "-accel", "tcg,thread=multi", "-cpu", "max,la57=off"),
            *("-chardev", f"socket,id=swtpm,path={_value(tpm_socket)}"),
            *("-tpmdev", "emulator,id=tpm,chardev=swtpm", "-device", "tpm-crb,tpmdev=tpm"),
        ]

    def _real(self) -> list[str]:
        """For QEMU 10.1 or later. `keyturn.image.measure` predicts the registers of just this."""
        if self.machine == "snp":  # by default, with no debugging and no optional SEV feature
            cpu = self.shape.cpu_type
            guest = "sev-snp-guest,id=guest,cbitpos=51,reduced-phys-bits=1,kernel-hashes=on"
        else:
            cpu = "host"
            guest = (
                '{"qom-type":"tdx-guest","id":"guest",'
                '"quote-generation-socket":{"type":"vsock","cid":"2","port":"4050"}}'
            )
        return [
            *("-machine", "q35,kernel-irqchip=split,vmport=off,confidential-guest-support=guest"),
            *("-accel", "kvm", "-cpu", cpu, "-object", guest),
            *("-kernel", str(self.build.kernel), "-initrd", str(self.build.initrd)),
            *("-append", direct.command_line(self.build, self.machine)),
            *("-object", "iommufd,id=iommufd", "-device", "pcie-root-port,id=gpu,chassis=1"),
            *("-device", f"vfio-pci,host={self.gpu},bus=gpu,iommufd=iommufd,rombar=0"),
            # The H100 has a BAR of 128 GiB, besides smaller ones.
            *("-fw_cfg", "name=opt/ovmf/X-PciMmio64Mb,string=262144"),
        ]

    def _disks(self) -> list[str]:
        arguments = []
        for number, path in enumerate(self.drives):
            access = "discard=unmap" if path == self.disks.state else "readonly=on"
            drive = f"if=none,id=disk{number},format=raw,{access},file={_value(path.absolute())}"
            device = f"virtio-blk-pci,drive=disk{number},{self._virtio}"
            boots = self.machine == "emulated" and path == self.build.disk
            arguments += ["-drive", drive, "-device", device + ",bootindex=1" * boots]
        return arguments

    def _network(self) -> list[str]:
        # On real hardware, the attester fetches collateral from the vendors.
        restrict = "on" if self.machine == "emulated" else "off"
        forward = f"tcp:{self.host}:{self.port}-:{GUEST_PORT}"
        return [
            *("-netdev", f"user,id=net,ipv6=off,restrict={restrict},hostfwd={forward}"),
            *("-device", f"virtio-net-pci,netdev=net,romfile=,{self._virtio}"),
        ]

    @property
    def _virtio(self) -> str:
        return "disable-legacy=on" + ",iommu_platform=on" * (self.machine != "emulated")


def _value(path: Path) -> str:
    return str(path).replace(",", ",,")
