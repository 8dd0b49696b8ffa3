"""The messages that tenants, operators and the appliance's processes exchange. No I/O."""
