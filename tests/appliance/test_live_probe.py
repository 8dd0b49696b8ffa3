"""The live game's logic, against a model of an appliance that has the real policy and no clock."""

import json
import random
from collections import namedtuple
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import dataclass, replace
from types import SimpleNamespace

import httpx2
import pytest

from keyturn.client.operator import Console
from keyturn.client.probing import channels, stopwatch
from keyturn.client.probing.crowd import Crowd, ground_seed
from keyturn.client.probing.report import findings
from keyturn.client.probing.run import Sizes, run
from keyturn.client.probing.stopwatch import Answer, Stopwatch
from keyturn.errors import ApiError, InputError, KeyturnError
from keyturn_attestation.claims import Sharing
from keyturn_policies.ledger import Ledger
from keyturn_policies.sharing import ITEM_TOKENS, Member, PoolRules, SharingPolicy, is_sponsor
from tests.support.appliance import Home

GAMES = Sizes(games=300, probes=3, items=4, channel_games=0, fill=0)
CHANNELS = replace(GAMES, games=40, channel_games=100, fill=16)

Guest = namedtuple("Guest", "name member")


@dataclass
class Model:
    """Stands for both the crowd and the stopwatch. A token is a byte."""

    q: float = 0.02
    context: int = 4096
    sponsor_items: int = 32
    device_items: int = 40
    item_ms: float = 10
    all_sponsor: bool = False
    ignores_level: bool = False
    drift: float = 1  # how much slower each request makes the machine

    def __post_init__(self):
        self.statement = SimpleNamespace(sharing=Sharing(pool_q=self.q))
        self.policy = SharingPolicy(PoolRules(per_sponsor=self.sponsor_items))
        self.device, self.parked = Ledger(total=self.device_items), set()
        self.tenants = self.requests = self.backlog = 0

    def join(self, count, level="private", *, q=None, sponsor=None):
        offered = self.statement.sharing
        accepted = offered if q is None else Sharing(pool_q=q)
        level = "pool" if self.ignores_level else level
        names, self.tenants = range(self.tenants, self.tenants + count), self.tenants + count
        ground = self.q > 0 and (sponsor or self.all_sponsor)
        seeds = (ground_seed(self.q, True) if ground else random.randbytes(32) for _ in names)
        return [
            Guest(name, Member.of(str(name), seed, level, accepted, offered))
            for name, seed in zip(names, seeds, strict=True)
        ]

    def ask(self, guest, system):
        self.requests += 1
        text = f"system: {system}"
        if len(text) > self.context:
            raise ApiError(400, "invalid_request", "too long")
        items = [text[:end] for end in range(ITEM_TOKENS, len(text) + 1, ITEM_TOKENS)]
        shared = self.policy.serve(guest.member, items, len(items), 0).hits
        own = [(guest.name, item) for item in items[shared:]]
        missed = sum(key not in self.parked for key in own)
        revived = sum(key not in self.device for key in own) - missed
        self.parked.update(own)
        self.device.keep(guest.name, own, 0)
        ms = self.step(missed * self.item_ms + revived * self.item_ms / 2)
        return Answer(ms, len(text), (len(items) - missed) * ITEM_TOKENS)

    def stream(self, guest):
        self.requests += 1
        ms = 0
        while True:
            yield (ms := ms + self.step(0))

    def wait(self, ms):
        self.backlog = max(0, self.backlog - ms)

    def step(self, work):
        ms, self.backlog = 10 + work + self.backlog + random.expovariate(1), 0
        return ms * self.drift**self.requests

    def submit(self, request):
        """As a thread would: the neighbour's next step waits for this request."""
        done = Future()
        done.set_result(request())
        self.backlog = done.result().ms
        return done


@pytest.fixture
def play(monkeypatch):
    def play(model, sizes=GAMES):
        random.seed(0)
        monkeypatch.setattr(channels, "ThreadPoolExecutor", lambda _: nullcontext(model))
        outcomes = run(model, model, sizes, lambda steps, title: steps)
        assert model.tenants == sizes.tenants and model.requests <= sizes.most_requests
        return outcomes

    return play


def verdict(outcomes):
    found = findings(outcomes)
    word = found.details["pool"]["verdict"]
    assert found.failed == (word != "pass")
    return word, found.verdict


def lower(outcome):
    return outcome.curve.strongest.lower


def test_a_sound_pool_passes_and_both_controls_fall(play):
    outcomes = play(Model())
    assert verdict(outcomes)[0] == "pass"
    assert lower(outcomes["share-all"]) > 0.9 and lower(outcomes["pool-sponsor"]) > 0.6
    assert lower(outcomes["pool"]) <= 0.02 and lower(outcomes["private"]) == 0
    assert [point.probes for point in outcomes["pool"].curve.points] == [1, 2, 3]
    counts = {"timed": 300, "cached": 150, "contradicted": 0}
    assert outcomes["share-all"].details.items() >= counts.items()


@pytest.mark.parametrize(
    ("fault", "leaks"), [("all_sponsor", "pool"), ("ignores_level", "private")]
)
def test_a_leak_trips_the_stop_rule(play, fault, leaks):
    outcomes = play(Model(**{fault: True}))
    word, reason = verdict(outcomes)
    assert word == "stop" and f"the {leaks} " in reason
    assert outcomes[leaks].curve.probes_needed == 1


def test_the_statements_q_is_the_one_to_judge_by(play):
    outcomes = play(Model(q=0.4))
    assert 0.02 < lower(outcomes["pool"]) <= 0.4 and verdict(outcomes)[0] == "pass"


def test_a_run_with_no_pool_shows_nothing(play):
    stopped = Model()
    stopped.policy.stop()
    for model in stopped, Model(q=0):
        word, reason = verdict(play(model))
        assert word == "inconclusive" and "pool-sponsor did not fall" in reason


def test_the_threshold_follows_a_machine_that_slows_down(play):
    assert lower(play(Model(drift=1.001))["share-all"]) > 0.9


def test_times_alone_decide(play):
    outcomes = play(Model(item_ms=0, all_sponsor=True))
    assert verdict(outcomes)[0] == "inconclusive" and lower(outcomes["share-all"]) == 0
    assert outcomes["share-all"].details["cached"] == 150


@pytest.mark.parametrize("model", [Model(context=300), Model(sponsor_items=2)])
def test_prompts_fit_the_context_and_the_sponsor_cap(play, model):
    outcomes = play(model)
    assert verdict(outcomes)[0] == "pass" and outcomes["pool"].details["prompt_tokens"] == 256


def test_a_context_too_short_for_an_item_is_named(play):
    with pytest.raises(KeyturnError, match="no room for an item"):
        play(Model(context=100))


def of_channels(outcomes):
    names = ["batch", "decode-rate", "queue", "occupancy"]
    return [outcomes[f"channel:{name}"] for name in names]


def test_each_channel_is_found_and_none_stops_pooling(play):
    outcomes = play(Model(), CHANNELS)
    assert all(lower(outcome) > 0.6 for outcome in of_channels(outcomes))
    assert outcomes["channel:batch"].details["effect_ms"] == pytest.approx(40, abs=2)
    assert findings(outcomes).details["channel:batch"]["must_stop"] is False
    assert verdict(outcomes)[0] == "pass"


def test_no_channel_is_found_if_the_target_does_the_same_in_both_worlds(play, monkeypatch):
    request = channels.Target.request
    monkeypatch.setattr(channels.Target, "request", lambda self, hit: request(self, False))
    for outcome in of_channels(play(Model(), CHANNELS)):
        assert outcome.curve.strongest.games == 100 and lower(outcome) == 0
        assert abs(outcome.details["effect_ms"]) < 1


def test_a_cache_that_cannot_be_filled_is_not_called_safe(play):
    occupancy = play(Model(device_items=1000), CHANNELS)["channel:occupancy"]
    assert "8,192 other tokens: they did not fill" in occupancy.details["note"]
    assert (occupancy.curve.strongest.games, occupancy.curve.strongest.upper) == (0, 1)


def ask_server(*events, status=200, refusals=0):
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"
    replies = [httpx2.Response(429, headers={"retry-after": "60"})] * refusals
    replies.append(httpx2.Response(status, text=body))
    transport = httpx2.MockTransport(lambda request: replies.pop(0))
    http = httpx2.Client(base_url="https://127.0.0.1", transport=transport)
    return Stopwatch(http, "m").ask(SimpleNamespace(token="t"), "a")


def test_the_stopwatch_reads_usage_and_passes_on_errors():
    token = {"choices": [{"delta": {"content": "x"}}]}
    usage = {"prompt_tokens": 9, "prompt_tokens_details": {"cached_tokens": 4}}
    assert ask_server(token, {"choices": [], "usage": usage})[1:] == (9, 4)
    with pytest.raises(KeyturnError, match="without its usage"):
        ask_server(token)
    with pytest.raises(ApiError, match="The engine failed"):
        ask_server(token, {"error": {"message": "The engine failed", "code": "engine_unavailable"}})
    with pytest.raises(ApiError, match="HTTP 503"):
        ask_server(status=503)


def test_the_stopwatch_waits_for_the_plan_and_does_not_time_the_wait(monkeypatch):
    slept = []
    clock = SimpleNamespace(sleep=slept.append, perf_counter=lambda: sum(slept))
    monkeypatch.setattr(stopwatch, "time", clock)
    usage = {"prompt_tokens": 9, "prompt_tokens_details": {"cached_tokens": 4}}
    assert ask_server({"choices": [{}], "usage": usage}, refusals=2) == (0, 9, 4)
    assert [int(seconds) for seconds in slept] == [60, 60]


def registered(crowd, appliance):
    with Console(crowd.url, appliance.policy) as console:
        return {tenant.name for tenant in console.tenants() if tenant.name.startswith("probe-")}


@pytest.fixture
def crowd(appliance, monkeypatch):
    monkeypatch.setenv("KEYTURN_HOME", str(appliance.home.path))
    return Crowd(appliance.url, appliance.policy)


def test_a_crowd_is_served_writes_no_key_and_is_removed_on_ctrl_c(appliance, crowd):
    keys = set(appliance.home.path.rglob("*.key"))
    with pytest.raises(KeyboardInterrupt), crowd:
        guests = crowd.join(3)
        assert [appliance.outcome(guest.token) for guest in guests] == ["ok"] * 3
        assert registered(crowd, appliance) == {guest.name for guest in guests}
        raise KeyboardInterrupt
    assert {appliance.post(guest.token).status_code for guest in guests} == {401}
    assert not registered(crowd, appliance)
    assert set(appliance.home.path.rglob("*.key")) == keys


def test_a_guest_that_never_got_in_keeps_no_other_from_being_removed(appliance, crowd, monkeypatch):
    with pytest.raises(ApiError), crowd:
        crowd.join(1)
        monkeypatch.setattr("keyturn.client.operator.invite", lambda *_: "forged")
        crowd.join(1)
    assert not registered(crowd, appliance)


def test_a_crowd_is_removed_after_a_restart_or_else_says_so(make_appliance, monkeypatch, caplog):
    own = make_appliance().start()
    monkeypatch.setenv("KEYTURN_HOME", str(own.home.path))
    with Crowd(own.url, own.policy) as crowd:
        crowd.join(2)
        own.restart()
    assert not registered(crowd, own) and not caplog.text
    with Crowd(own.url, own.policy) as crowd:
        crowd.join(1)
        own.stop()
    assert "`keyturn operator remove` clears what is left of probe-*" in caplog.text


def test_a_crowd_needs_a_plan_that_exists(appliance, monkeypatch):
    monkeypatch.setenv("KEYTURN_HOME", str(appliance.home.path))
    with pytest.raises(InputError, match=r"plans are: .*default"):
        Crowd(appliance.url, appliance.policy, plan="walrus")


def test_a_crowd_has_the_level_q_and_coin_asked_for(crowd):
    with crowd:
        for sponsor in True, False:
            for guest in crowd.join(2, "pool", q=0.01, sponsor=sponsor):
                record = guest.key_file.current_record
                assert (record.sharing, record.accepted.pool_q) == ("pool", 0.01)
                assert is_sponsor(guest.key_file.keys.sharing_seed, 0.01) == sponsor


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--fill", "2"], "go with --url"),
        (["--url", "https://127.0.0.1"], "needs --policy"),
        (["--url", "https://127.0.0.1", "--policy", "p", "--probes", "1001"], "1,000 probes"),
    ],
)
def test_wrong_options_are_refused_before_any_request(tmp_path, options, cause):
    assert cause in Home(tmp_path).run("sharing", "probe", *options, status=2).stderr
