"""The SEV-SNP launch digest, for a kernel that QEMU boots directly with `kernel-hashes=on`."""

from sevsnpmeasure import guest
from sevsnpmeasure.vcpu_types import CPU_SIGS

from keyturn.errors import InputError
from keyturn.image.build import Build
from keyturn.image.measure import direct, firmware
from keyturn.image.shape import Shape

SNP_ACTIVE = 1  # the only SEV feature that QEMU sets unasked
MAX_CPUS = 4096


def launch_digest(build: Build, shape: Shape) -> str:
    if shape.cpu_type not in CPU_SIGS:
        raise InputError(f"{shape.cpu_type!r} is none of these CPU types: {', '.join(CPU_SIGS)}")
    if not 1 <= shape.cpus <= MAX_CPUS:
        raise InputError(f"a machine has 1 to {MAX_CPUS} CPUs, not {shape.cpus}")
    path = build.firmware("snp")
    if firmware.confined(found := path.read_bytes()) != found:
        raise InputError(f"{path} would start programs that the launch digest does not cover")
    try:
        digest: bytes = guest.snp_calc_launch_digest(
            vcpus=shape.cpus,
            vcpu_sig=CPU_SIGS[shape.cpu_type],
            ovmf_file=str(path),
            kernel=str(build.kernel),
            initrd=str(build.initrd),
            append=direct.command_line(build, "snp"),
            guest_features=SNP_ACTIVE,
            ovmf_hash_str="",
        )
    except AssertionError, RuntimeError, ValueError:
        raise InputError(f"{path} is not the AmdSev build of OVMF, or is damaged") from None
    return digest.hex()
