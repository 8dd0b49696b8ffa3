"""The size and kind of a virtual machine, on which its launch measurement depends."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Shape:
    cpus: int = 16
    cpu_type: str = "EPYC-Genoa"  # QEMU's name for it. Only SNP uses it.
    memory_gib: int = 128
