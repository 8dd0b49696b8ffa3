"""What QEMU hands to the firmware when it boots a kernel directly."""

from keyturn.errors import InputError
from keyturn.files import read_bytes
from keyturn.image.build import Build, Machine

# SEV-SNP does not measure the host's ACPI code, which can write the guest's memory (BadAML). Linux
# loads that code in acpi_init alone, and by then has taken its CPUs from the tables that hold none.
NO_ACPI_CODE = (
    "initcall_blacklist=acpi_init pci=lastbus=1 pcie_ports=compat "
    "erst_disable bert_disable reboot=pci"  # which would write to addresses that tables name
)


def command_line(build: Build, machine: Machine) -> str:
    text = read_bytes(build.command_line).decode("latin-1")
    if not (text and text.isascii() and text.isprintable()):
        raise InputError(f"{build.command_line} should be printable ASCII, with no line ending")
    return f"{text} {NO_ACPI_CODE}" if machine == "snp" else text
