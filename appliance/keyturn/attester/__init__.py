"""The one process that may ask for hardware reports. It states only what it has seen itself."""
