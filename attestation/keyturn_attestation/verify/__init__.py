"""Evidence in, checks and claims out. Nothing here uses the network or reads the clock."""
