"""Under lasting load, with orders and nuisances, memory and descriptors stay flat."""

import os
import time
from statistics import median

import pytest

from tests.stress.stage import REVOKED, SUSPENDED, WITHDRAWN
from tests.support import nuisances

SECONDS = 60 * float(os.environ.get("SOAK_MINUTES", 20))
MIB = 1 << 20
GROWTH = {"MiB": 8, "descriptors": 8}  # what passes for flat


def churn(stage, turn):
    """A little of everything that leaves something to clear away."""
    customer = stage.tenants[turn % len(stage.tenants)]
    users, passer_by = stage.users_of(customer), stage.new_user(customer)
    with stage.fault("orders", WITHDRAWN, SUSPENDED, REVOKED, users=users):
        if turn % 3 == 0:
            stage.rotate(customer)
        elif turn % 3 == 1:
            stage.erase(customer).end()
            customer.tenant.start()
        else:
            stage.suspend(customer).end()
            stage.unsuspend(customer)
    stage.ask(passer_by)
    stage.revoke(passer_by)
    with nuisances.connect(stage.appliance) as unfinished, nuisances.flood(stage.appliance, 1):
        unfinished.sendall(nuisances.head("/v1/tenant", 1000) + b"{")
        time.sleep(0.5)


def own_mib(process):
    """Without pages of files, which the kernel may take back and so hide a leak."""
    memory = process.memory_info()
    return (memory.rss - memory.shared) / MIB


def growth(stage, parts, seconds):
    """Of each part, from the second quarter's median to the last's. The first is for warming up."""
    processes, quarters, turn = {part: stage.process(part) for part in parts}, [], 0
    for _ in range(4):
        samples, end = [], time.monotonic() + seconds / 4
        while time.monotonic() < end:
            churn(stage, turn := turn + 1)
            time.sleep(seconds / 240)
            samples.append(
                {(part, "MiB"): own_mib(p) for part, p in processes.items()}
                | {(part, "descriptors"): p.num_fds() for part, p in processes.items()}
            )
        quarters.append({key: median(sample[key] for sample in samples) for key in samples[0]})
    for key in quarters[0]:
        print(*key, "by quarter:", *(f"{quarter[key]:.1f}" for quarter in quarters))
    grown = {key: quarters[3][key] - quarters[1][key] for key in quarters[0]}
    return {key: more for key, more in grown.items() if more > GROWTH[key[1]]}


@pytest.mark.soak
@pytest.mark.timeout(SECONDS + 1200)
@pytest.mark.parametrize("engine", ["stub", "vllm"])
def test_memory_and_descriptors_stay_flat(make_stage, engine):
    stage = make_stage(real=engine == "vllm")
    parts = ["supervisor", "attester", "gateway", "worker", "proxy", "engine"]
    grown = growth(stage, parts + ["core"] * (engine == "vllm"), SECONDS)
    stage.assert_sound()
    assert not grown


@pytest.mark.stress
def test_control_a_leak_is_seen(make_stage):
    stage = make_stage("lapses.on_cue")
    (stage.appliance.folder / "leaks").touch()
    assert growth(stage, ["worker"], 8).keys() == {("worker", "MiB"), ("worker", "descriptors")}
