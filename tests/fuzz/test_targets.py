from tests.fuzz.targets import targets


def test_every_target_takes_its_seed():
    """A target that refused it would never get past its first check."""
    for seed, parse in targets().values():
        parse(seed)
