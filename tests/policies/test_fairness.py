"""The fair queue, under an engine that does as it is told."""

import random
from collections import Counter
from dataclasses import dataclass, replace

import pytest

from keyturn_policies.fairness import LOOK_AHEAD, Capacity, FairQueue

ROOMY = Capacity(sequences=32, step_tokens=1024, prefill_tokens=128, burst_sequences=0, adapters=2)


@dataclass(eq=False)
class Job:
    tenant: str
    prompt: int
    answer: int
    adapter: str | None = None
    ready: bool = True
    read: int = 0
    made: int = 0

    @property
    def unread(self):
        return self.prompt - self.read

    def can_start(self):
        return self.ready


class Engine:
    def __init__(self, **capacity):
        self.queue = FairQueue(replace(ROOMY, **capacity))
        self.jobs, self.running, self.served, self.preemptions = set(), set(), Counter(), 0

    def send(self, tenant, count=1, prompt=1, answer=1000, weight=1, **more):
        for _ in range(count):
            self.jobs.add(job := Job(tenant, prompt, answer, **more))
            self.queue.add(job, weight)
        return job

    def end(self, job):
        self.jobs.remove(job), self.running.discard(job), self.queue.remove(job)

    def step(self, steps=1):
        """Gives the tokens of each tenant in the last step."""
        for _ in range(steps):
            turn, tokens, limits = self.queue.plan(False), Counter(), self.queue.capacity
            assert set(turn.preempted) <= self.running
            self.running -= set(turn.preempted)
            self.preemptions += len(turn.preempted)
            assert turn.going_on <= self.running and self.running.isdisjoint(turn.starting)
            for job in turn.preempted:
                job.read = job.prompt - 1 if job.read == job.prompt else job.read
            for job in [*sorted(turn.going_on, key=lambda job: job.unread), *turn.starting]:
                read = min(job.unread, turn.prefill_tokens[job.tenant])
                if job.unread and not read:
                    continue
                if job not in self.running:
                    assert job.ready
                    self.running.add(job), self.queue.start(job)
                turn.prefill_tokens[job.tenant] -= read
                job.read += read
                job.made += (made := not job.unread)
                tokens[job.tenant] += read or 1
                self.served[job.tenant] += read + 2 * made
                self.queue.charge(job, read, made)
            assert len(self.running) <= limits.sequences and tokens.total() <= limits.step_tokens
            assert len({job.adapter for job in self.running} - {None}) <= limits.adapters
            assert tokens or turn.preempted or not any(job.ready for job in self.jobs)
            for job in [job for job in self.running if job.made == job.answer]:
                self.end(job)
        return tokens

    def steps_until_done(self, job, meanwhile=lambda: None):
        steps = 0
        while job in self.jobs and steps < 500:
            meanwhile(), self.step()
            steps += 1
        return steps


def test_a_tenant_alone_has_the_whole_engine():
    engine = Engine()
    engine.send("a", 200)
    assert engine.step(2) == {"a": 32}


@pytest.mark.parametrize("spare", [0, 5])
def test_a_burst_gets_what_the_others_do_and_the_spare_room(spare):
    engine = Engine(burst_sequences=spare)
    engine.send("burst", 200)
    engine.step(3)
    light = [engine.send(name, answer=10) for name in "abcd"]
    assert engine.step() == {"burst": 1 + spare, **dict.fromkeys("abcd", 1)}
    assert engine.preemptions == 4
    engine.step(9)
    assert engine.jobs.isdisjoint(light) and engine.step(2) == {"burst": 32}


def test_a_bursts_running_requests_take_turns():
    engine = Engine()
    engine.send("burst", 5)
    engine.step()
    engine.send("light")
    engine.step(50)
    assert [job.made for job in engine.running if job.tenant == "burst"] == [11] * 5


def test_one_light_tenant_does_not_empty_a_busy_engine():
    engine = Engine()
    for name in "abc":
        engine.send(name, 50)
    engine.send("light")
    assert engine.step(2).total() == 32


def test_a_long_prompt_is_read_in_parts_beside_the_others():
    engine = Engine()
    engine.send("long", 3, prompt=100_000)
    engine.step()
    engine.send("short", prompt=50)
    assert [engine.step(), engine.step()] == [{"long": 128, "short": 50}, {"long": 128, "short": 1}]


@pytest.mark.parametrize("weight", [1, 3, 0.25])
def test_service_follows_weight_whatever_the_shape_of_requests(weight):
    engine = Engine(sequences=8)
    engine.send("a", 3000, prompt=100, answer=10, weight=weight)
    engine.send("b", 3000, prompt=5, answer=10)
    engine.step(1000)
    assert engine.served["a"] / engine.served["b"] == pytest.approx(weight, rel=0.05)


@pytest.mark.parametrize("trickles", [False, True])
def test_quiet_times_earn_no_credit(trickles):
    engine = Engine(sequences=8, burst_sequences=8)
    engine.send("steady", 3000, answer=10)
    engine.send("quiet", answer=1000 if trickles else 1)
    engine.step(500)
    engine.send("quiet", 3000, answer=10)
    engine.served.clear()
    engine.step(200)
    assert engine.served["quiet"] / engine.served["steady"] == pytest.approx(1, rel=0.1)


def test_leaving_for_a_moment_clears_no_debt():
    engine = Engine(sequences=1)
    engine.send("steady", 3000, prompt=10, answer=1)
    for _ in range(500):
        if not any(job.tenant == "darting" for job in engine.jobs):
            engine.send("darting", prompt=100, answer=1)
        engine.step()
    assert engine.served["darting"] / engine.served["steady"] == pytest.approx(1, rel=0.1)


def test_nobodys_only_request_is_preempted():
    engine = Engine(sequences=4)
    for name in "abcdefgh":
        engine.send(name, answer=20, weight=ord(name) - 96)
        engine.step()
    engine.step(50)
    assert not engine.jobs and not engine.preemptions


def test_an_adapter_gets_a_slot_though_the_others_are_always_in_use():
    engine = Engine(burst_sequences=32)

    def others():
        for name in "ab":
            engine.send(name, answer=5, adapter=name)

    for _ in range(10):
        others(), engine.step()
    assert engine.steps_until_done(engine.send("c", answer=1, adapter="c"), others) <= 7
    assert not engine.preemptions


def test_a_tenant_that_holds_all_adapter_slots_gives_one_up():
    engine = Engine(burst_sequences=32)
    for adapter in "xy":
        engine.send("hog", 2, adapter=adapter)
    engine.step(3)
    assert engine.steps_until_done(engine.send("c", answer=1, adapter="c")) == 2


def test_a_long_line_that_cannot_start_costs_a_step_no_more_than_a_short_one(monkeypatch):
    engine, asked = Engine(), []
    monkeypatch.setattr(Job, "can_start", lambda job: asked.append(job) or job.ready)
    engine.send("stuck", 4096, ready=False)
    engine.send("other")
    assert engine.step() == {"other": 1} and len(asked) == LOOK_AHEAD + 1


@pytest.mark.parametrize("seed", range(60))
def test_every_request_ends_within_the_limits_and_nothing_is_left(seed):
    draw = random.Random(seed)
    engine = Engine(
        sequences=draw.choice([1, 2, 8]),
        step_tokens=draw.choice([16, 200]),
        prefill_tokens=draw.choice([16, 128]),
        burst_sequences=draw.choice([0, 1, 100]),
        adapters=draw.choice([1, 2]),
    )
    sent = []
    for _ in range(150):
        match draw.choices(["send", "step", "abort", "ready"], [4, 4, 1, 1])[0]:
            case "send":
                tenant = draw.choice("aaabbcde")
                shape = draw.choice([1, 1, 6]), draw.choice([1, 20, 150]), draw.choice([1, 3, 20])
                adapter = draw.choice([None, None, tenant + "1", tenant + "2"])
                weight, ready = draw.choice([0.01, 1, 1, 100]), draw.random() < 0.8
                sent.append(engine.send(tenant, *shape, weight, adapter=adapter, ready=ready))
            case "step":
                engine.step(draw.choice([1, 10]))
            case "abort" if sent and (job := draw.choice(sent)) in engine.jobs:
                engine.end(job)
            case "ready":
                for job in engine.jobs:
                    job.ready = True
    for job in engine.jobs:
        job.ready = True
    engine.step(4000)
    assert not (engine.jobs or engine.queue._active or engine.queue._ahead)
