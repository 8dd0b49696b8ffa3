"""SHA-384 digests of the keys with which Microsoft signs its confidential VMs' paravisor."""

MICROSOFT_ID_KEYS: list[str] = []
