"""Parking and sharing as tenants meet them: through the whole appliance, over the real vLLM."""

import json
import os
import subprocess
from contextlib import closing
from unittest import mock

import pytest

from keyturn.client.probing.crowd import Crowd
from tests.support.appliance import KEYTURN, Appliance, eventually
from tests.support.models import WIDE, tiny_model

pytestmark = pytest.mark.engine

CHAT = "/v1/chat/completions"
PUBLISHED = "Be kind. " * 30  # with the template, two items of a token for each byte
QUESTION = {"role": "user", "content": "q" * 150}


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharing")
    (folder / "catalogue.toml").write_text(f'[prompts]\nkind = "{PUBLISHED}"')
    with closing(Appliance(folder, tiny_model(folder / "wide", **WIDE))) as made:
        made.set_table("engine", max_context=1024, cache_mib=16)
        made.set_table("sharing", catalogue=str(folder / "catalogue.toml"))
        made.set_table("parking", ram_mib=0)
        yield made.start()
        made.stop()
        assert not parked(made)


@pytest.fixture
def join(real):
    """Gives a new pool tenant's token."""
    home = {"KEYTURN_HOME": str(real.home.path)}
    with mock.patch.dict(os.environ, home), Crowd(real.url, real.policy) as crowd:
        yield lambda level="pool", sponsor=False: crowd.join(1, level, sponsor=sponsor)[0].token


def parked(appliance):
    return set((appliance.home.path / "parked").glob("*/*"))


def system(text, role="system"):
    return {"role": role, "content": text}


def cached(appliance, token, *messages, **fields):
    answer = appliance.post(token, CHAT, messages=messages, max_tokens=1, **fields).json()
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_the_catalogue_serves_those_who_chose_it_unless_they_narrow(real, join):
    ask = system(PUBLISHED), QUESTION
    levels = "private", "catalogue", "pool"
    assert [cached(real, join(level), *ask) for level in levels] == [0, 256, 256]
    token = join()
    salts = [{"cache_salt": "a"}, {"prompt_cache_key": "a"}, {"cache_salt": "b"}]
    assert [cached(real, token, *ask, **salt) for salt in salts] == [0, 0, 0]
    assert cached(real, token, *ask, cache_salt="a") == 432
    assert cached(real, join(), *ask, cache_salt="a") == 0


@pytest.mark.parametrize(
    ("messages", "fields", "sponsor", "pooled"),
    [
        ([system("a" * 300), QUESTION], {}, True, 256),
        ([system("b" * 100, "developer"), system("b" * 100), QUESTION], {}, True, 128),
        ([system("c" * 300), QUESTION], {}, False, 0),
        ([system("d" * 300), QUESTION], {"cache_salt": "d"}, True, 0),
        ([system("e" * 112), QUESTION], {}, True, 0),  # the question's first letter would fit
        ([system("f" * 300, "user"), system("f" * 300), QUESTION], {}, True, 0),
    ],
)
def test_only_sponsors_leading_system_text_is_pooled(real, join, messages, fields, sponsor, pooled):
    for _ in range(2):
        assert cached(real, join(sponsor=sponsor), *messages, **fields) == 0
    assert [cached(real, join(level), *messages) for level in ("pool", "catalogue")] == [pooled, 0]


def test_the_tenant_sets_its_level_and_the_operator_stops_the_pool(real, join):
    template, token = system("g" * 200), real.onboard("chooser")
    sponsors, place = (
        [join(sponsor=True) for _ in range(2)],
        ("--url", real.url, "--policy", real.policy),
    )

    def a_new_user_hits(name):
        for sponsor in sponsors:
            cached(real, sponsor, template, QUESTION)
        return cached(real, real.tenants.token("chooser", "--user", name), template, QUESTION)

    assert cached(real, token, template, QUESTION) == a_new_user_hits("ann") == 0
    real.tenants.run("tenant", "sharing", "chooser", "pool")
    assert a_new_user_hits("bob") == 128
    real.home.run("operator", "sharing", "stop", *place)
    assert a_new_user_hits("cy") == 0
    real.home.run("operator", "sharing", "resume", *place)
    assert a_new_user_hits("di") == 128


@pytest.mark.parametrize("ending", ["rotate", "erase"])
def test_a_parked_prompt_is_its_tenants_alone_until_its_key_goes(real, join, ending):
    token, prompt = real.onboard(ending), system(ending * 50, "user")
    before = parked(real)
    assert cached(real, token, prompt) == 0
    own = eventually(lambda: parked(real) - before)
    flooder = join("private")
    for letter in "wxyz":  # more than the device holds
        cached(real, flooder, system(letter * 1000, "user"))
    assert cached(real, join(), prompt) == 0 and cached(real, token, prompt) >= 256

    real.tenants.run("tenant", ending, ending)
    eventually(lambda: not own <= parked(real))
    real.tenants.run("tenant", "release", ending)
    assert cached(real, token, prompt) == 0


@pytest.mark.long
def test_by_real_times_sharing_everything_falls_and_the_pool_does_not(real):
    """So few games, on a busy machine, may not prove that the controls fall. The benchmark does."""
    sizes = "--games", "16", "--probes", "1", "--channel-games", "0"
    command = [*KEYTURN, "sharing", "probe", "--url", real.url, "--policy", real.policy, *sizes]
    done = subprocess.run([*command, "--json"], env=real.home.environment(), capture_output=True)
    found = json.loads(done.stdout)
    assert min(found[control]["advantage"] for control in ("share-all", "pool-sponsor")) >= 0.5
    assert found["pool"]["lower"] <= 0.02 and found["private"]["lower"] == 0
