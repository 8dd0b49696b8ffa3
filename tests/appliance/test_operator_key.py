import keyturn
from keyturn.files import read_toml
from keyturn.settings import Settings
from tests.support.appliance import Home


def test_a_new_operator_key_takes_over_as_the_manual_says(make_appliance, tmp_path):
    appliance, new = make_appliance().start(), Home(tmp_path / "new")
    token, unused = appliance.onboard("acme"), appliance.invite("late")
    new.run("operator", "init")
    settings = appliance.home.path / "appliance.toml"
    old, pin = (
        read_toml(home.path / settings.name, Settings).operator for home in (appliance.home, new)
    )
    settings.write_text(settings.read_text().replace(old, pin))
    appliance.tenants.run("policy", "add", appliance.policy, "--operator", pin)
    appliance.restart()

    appliance.tenants.run("tenant", "release", "acme")
    place = "--url", appliance.url, "--policy", appliance.policy
    assert [each["name"] for each in new.json("operator", "tenants", *place)["tenants"]] == ["acme"]
    appliance.http = keyturn.http_client(appliance.url, policy=appliance.policy)
    assert appliance.outcome(token) == "ok"
    appliance.home.run("operator", "tenants", *place, status=1)
    appliance.run_onboard("late", unused, status=1)
