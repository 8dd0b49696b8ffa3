"""What this machine lacks to produce real evidence, judged from local devices alone."""

from pathlib import Path


def obstacles(devices: Path = Path("/dev")) -> list[str]:
    missing = []
    if not any((devices / name).exists() for name in ("sev-guest", "tdx_guest")):
        missing.append("this is no confidential VM (it has no /dev/sev-guest or /dev/tdx_guest)")
    if not (devices / "nvidiactl").exists():
        missing.append("it has no NVIDIA GPU (no /dev/nvidiactl)")
    return missing or ["this release cannot collect evidence from real hardware"]
