"""The guessing game, played against the operator's own running appliance by real times."""
