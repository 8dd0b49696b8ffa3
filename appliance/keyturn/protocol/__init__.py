"""The messages that tenants, operators and the appliance's processes exchange. No I/O."""

MAX_REQUEST_BYTES = 8 << 20
