"""Prefixes that several tenants read: the catalogue and the pool, on the device."""
