"""Evidence from the hardware of this machine, with the vendors' collateral for it."""
