import pytest

from keyturn.client.probing.crowd import Crowd
from keyturn_policies.sharing import is_sponsor


@pytest.fixture
def crowd(appliance, monkeypatch):
    monkeypatch.setenv("KEYTURN_HOME", str(appliance.home.path))
    return Crowd(appliance.url, appliance.policy)


def test_a_crowd_is_served_writes_no_key_and_is_erased_on_ctrl_c(appliance, crowd):
    with pytest.raises(KeyboardInterrupt), crowd:
        guests = crowd.join(3)
        assert [appliance.outcome(guest.token) for guest in guests] == ["ok"] * 3
        raise KeyboardInterrupt
    assert {appliance.outcome(guest.token) for guest in guests} == {"key_not_released"}
    assert [path.name for path in appliance.home.path.rglob("*.key")] == ["operator.key"]


def test_a_crowd_has_the_level_q_and_coin_asked_for(crowd):
    with crowd:
        for sponsor in True, False:
            for guest in crowd.join(2, "pool", q=0.01, sponsor=sponsor):
                record = guest.key_file.current_record
                assert (record.sharing, record.accepted.pool_q) == ("pool", 0.01)
                assert is_sponsor(guest.key_file.keys.sharing_seed, 0.01) == sponsor
