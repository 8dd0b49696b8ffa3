import json
import sys
from fractions import Fraction
from math import comb, inf
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keyturn import cli
from keyturn_policies.probe import contenders
from keyturn_policies.probe.adversary import Accounts, Adversary
from keyturn_policies.probe.contenders import RULES, Contender, positive_controls
from keyturn_policies.probe.game import measure, schedule
from keyturn_policies.probe.statistics import Curve, Tally, rate
from keyturn_policies.probe.world import World
from keyturn_policies.sharing import SharingPolicy
from tests.support.leaky_pools import LEAKY, ReadRenews

Q = 0.02


def chance_of(counts, trials, chance):
    p = Fraction(chance)
    return float(sum(comb(trials, k) * p**k * (1 - p) ** (trials - k) for k in counts))


@given(st.integers(0, 20), st.integers(0, 20), st.sampled_from([0.025, 1e-4]))
def test_each_bound_leaves_exactly_its_risk_in_the_binomial_tail(count, others, risk):
    trials = count + others
    _, lower, upper = rate(count, trials, risk)
    above = chance_of(range(count, trials + 1), trials, lower)
    below = chance_of(range(count + 1), trials, upper)
    assert above == pytest.approx(risk, rel=1e-5) if count else lower == 0
    assert below == pytest.approx(risk, rel=1e-5) if others else upper == 1


def test_bounds_of_many_games_approach_the_normal_ones():
    assert rate(500_000, 10**6, 0.025) == pytest.approx((0.5, 0.49902, 0.50098), abs=1e-6)


def test_the_risk_is_split_over_both_rates_and_every_number_of_probes():
    flawless = Tally()
    for sent in [True, False] * 50:
        flawless = flawless.after(sent=sent, yes=sent)
    curve = Curve.of(dict.fromkeys(range(1, 6), flawless), Q)
    assert curve.strongest.lower == pytest.approx(2 * (0.01 / 10) ** (1 / 50) - 1)


@pytest.mark.parametrize(("probes", "must_stop"), [(10**6, True), (10**6 + 1, False)])
def test_the_stop_rule_takes_the_fewest_probes_whose_lower_bound_exceeds_q(probes, must_stop):
    lucky, always_yes, proof = Tally(3, 3, 3, 0), Tally(99, 99, 99, 99), Tally(99, 80, 99, 1)
    curve = Curve.of({10**7: proof, probes: proof, 1: lucky, 2: always_yes, 10**8: lucky}, Q)
    assert (curve.probes_needed, curve.must_stop) == (probes, must_stop)
    assert curve.decisive_up_to == 10**7


def test_no_games_prove_nothing():
    report = Curve.of({1: Tally()}, Q).report()
    assert (report["lower"], report["upper"], report["probes_needed"]) == (0, 1, None)


def test_the_schedule_ends_at_the_number_asked_for():
    assert schedule(100, 30) == {1: 50, 2: 50, 5: 50, 10: 50, 20: 29, 30: 21}
    assert schedule(2, 10**6)[10**6] == 1


def test_every_probe_counted_reached_the_policy():
    probes, boots = [], []

    class Counting(SharingPolicy):
        def serve(self, member, items, eligible, now):
            if member.pool:
                probes.append(member)
            return super().serve(member, items, eligible, now)

    def boot(rules, _):
        boots.append(rules)
        return Counting(rules)

    contender = Contender(Q, boot=boot, target_level="private")
    curve = measure(contender, {10: 3, 300: 1}, Q, Random(0))
    assert [(point.probes, point.games) for point in curve.points] == [(10, 6), (300, 2)]
    assert len(probes) == 4 * 10 + 2 * 300
    assert len(set(probes)) == 65  # the sponsors that it ground, and a reader
    assert len(boots) > 20


def test_the_adversary_exposes_each_sponsor_at_once_and_nobody_else_ever():
    contender, random, seen = Contender(0.5), Random(0), set()
    accounts = Accounts.grind(contender, random)
    for sends in [True, False] * 10:
        world = World(contender, sends, 1500, random)
        exposed = sends and world._target.sponsor is not None
        assert Adversary(world, RULES, accounts).play() == (2 if exposed else inf)
        seen.add((sends, exposed))
    assert len(seen) == 3


@pytest.mark.parametrize("q", [Q, 0.3])
def test_the_advantage_against_the_pool_is_q(q):
    point = measure(Contender(q), {5: 2000}, q, Random(0)).strongest
    assert q / 3 < point.lower <= q <= point.upper


@pytest.mark.parametrize("name", positive_controls(Q))
def test_each_control_falls(name):
    curve = measure(positive_controls(Q)[name], {2: 16, 800: 16}, Q, Random(0))
    assert curve.must_stop
    assert curve.points[-1].advantage > 0.8


@pytest.mark.parametrize("name", ["noisy-threshold", "coin-per-boot"])
def test_a_single_draw_leaks_no_more_than_the_pool(name):
    point = measure(positive_controls(Q)[name], {2: 1000}, Q, Random(0)).strongest
    assert 0 < point.lower <= Q <= point.upper


@pytest.mark.parametrize("policy", LEAKY)
def test_each_way_for_a_reader_to_change_the_pool_is_found_by_its_moves(policy, monkeypatch):
    def advantage():
        contender = Contender(0.005, boot=lambda rules, _: policy(rules))
        return measure(contender, {60: 5}, Q, Random(0)).strongest.advantage

    assert advantage() == 1
    for move in policy.found_by:
        monkeypatch.setattr(Adversary, move, lambda self: None)
    assert advantage() == 0


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*options):
        monkeypatch.setattr(sys, "argv", ["keyturn", "sharing", "probe", *options])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        return stopped.value.code, *capsys.readouterr()

    return run


def test_the_report_holds_only_policies_and_follows_the_seed(run):
    options = "--json", "--games", "600", "--probes", "5", "--q", "0.3"
    status, out, _ = run(*options)
    report = json.loads(out)
    assert status == 0
    assert list(report) == ["pool", "private", *positive_controls(Q)]
    assert report["pool"]["lower"] <= 0.3
    assert report["private"]["advantage"] == 0
    needed = [report[name]["probes_needed"] for name in ("pool", "share-all", "threshold")]
    assert needed == [None, 1, 5]
    assert run(*options)[1] == out != run(*options, "--seed", "1")[1]


def test_a_pass_needs_every_control_to_fall(run, monkeypatch, tmp_path):
    options = "--games", "400", "--probes", "5"
    status, out, _ = run(*options)
    assert status == 0
    assert "Inconclusive: noisy-threshold, coin-per-boot did not fall" in out

    quick = {"share-all": positive_controls(Q)["share-all"]}
    monkeypatch.setattr(contenders, "positive_controls", lambda q: quick)
    status, out, _ = run(*options, "--plot", str(tmp_path / "probe.svg"))
    assert status == 0
    assert "Passed" in out
    assert ">share-all<" in (tmp_path / "probe.svg").read_text()


def test_a_leaking_pool_fails_and_says_how_to_stop(run, monkeypatch):
    monkeypatch.setattr(contenders, "SharingPolicy", ReadRenews)
    status, out, _ = run("--games", "100", "--probes", "10")
    assert status == 1
    assert "Stop pooling: at 10 probes" in out
    assert "keyturn operator sharing stop" in out


@pytest.mark.parametrize(
    "options", ["--q nan", "--q 0", "--q 1.1", "--games 1", "--probes 0", "--plot probe.txt"]
)
def test_unusable_options_are_refused_before_play(run, options):
    status, out, err = run(*options.split())
    assert (status, out) == (2, "")
    assert options.split()[0].lstrip("-") in err
