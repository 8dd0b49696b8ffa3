"""The guessing game, which measures how much a sharing policy tells an adversary."""
