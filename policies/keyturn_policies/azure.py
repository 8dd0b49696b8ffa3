"""SHA-384 digests of the keys with which Microsoft signs its confidential VMs' paravisor."""

MICROSOFT_ID_KEYS: list[str] = [
    "942fd93ebde6ea7a96efadeafc60f1c6b3d10e703b1dafd7555b92f7f3d32d0e"
    "006767648cba5b102af3d65756af4177",
]
