"""Pure decisions: no files, no network, no clock."""
