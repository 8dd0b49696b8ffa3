"""First-token times of SmolLM2 in the real engine: after a revive, and after a shared prefix."""

import os
import random
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from keyturn.engine.ticket import Ticket
from keyturn.settings import ParkingSettings, SharingSettings
from keyturn_policies.sharing import PRIVATE, Member
from tests.support.caches import NoCipher, clear_device, names, settle
from tests.support.engines import engine_environment, running

CONTEXT, SHARED, OWN = 2048, 1920, 128
ROUNDS = int(os.environ.get("ROUNDS", 40))
ENGINE = {"max_context": 2304, "max_batch_tokens": 2048, "cache_mib": 256}
draw = random.Random(0)


def tokens(count):
    return draw.choices(range(100, 40_000), k=count)


def first_token(engine, ticket, prompt, hits):
    clear_device(engine)
    start = time.perf_counter()
    (result,) = engine.generate((ticket, prompt), max_tokens=1, temperature=0)
    elapsed = time.perf_counter() - start
    assert result.num_cached_tokens == hits
    settle(engine)
    return 1000 * elapsed


def newcomer(engine, member=PRIVATE):
    engine.worker.load_key(name := next(names), os.urandom(32))
    return Ticket(name, member)


def revives(engines, tier):
    """A parked context and a new turn. The engines take turns, each going first as often."""
    context, tenants = tokens(CONTEXT), {}
    for mode, engine in engines.items():
        engine.scheduler.connector.store.in_ram.total = 1 << 30 if tier == "ram" else 0
        tenants[mode] = newcomer(engine)
        first_token(engine, tenants[mode], context, 0)
    for turn in (OWN, 16):
        times = {mode: [] for mode in engines}
        for number in range(ROUNDS):
            prompt = context + tokens(turn)
            for mode in sorted(engines, reverse=number % 2):
                times[mode].append(first_token(engines[mode], tenants[mode], prompt, CONTEXT))
        ratios = [a / b for a, b in zip(times["sealed"], times["off"], strict=True)]
        figures = {f"{mode}_ms": round(statistics.median(each)) for mode, each in times.items()}
        low, ratio, high = (round(each, 3) for each in statistics.quantiles(ratios))
        yield f"{tier}_turn_{turn}", figures | {"ratio": ratio, "quartiles": [low, high]}


def shared_prefix(engine):
    engine.worker.open_sharing([published := tokens(SHARED)])
    store, times, parked = engine.scheduler.connector.store, {}, {}
    for _ in range(max(ROUNDS // 5, 1)):
        for name, member, hits in ("unshared", PRIVATE, 0), ("shared", Member(True), SHARED):
            tenant = newcomer(engine, member)
            elapsed = first_token(engine, tenant, published + tokens(OWN), hits)
            times.setdefault(name, []).append(elapsed)
            parked[f"{name}_parks"] = 16 * store.ledger.held_by(tenant.handle) // store.block_bytes
            engine.worker.drop_key(tenant.handle)
    figures = {f"{name}_ms": round(statistics.median(each)) for name, each in times.items()}
    return figures | {"ratio": round(figures["unshared_ms"] / figures["shared_ms"], 1)} | parked


def measure():
    with ExitStack() as stack:
        model, engines = stack.enter_context(engine_environment()), {}
        for mode in ("off", "sealed"):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            caches = ParkingSettings(folder=folder), SharingSettings()
            engines[mode] = stack.enter_context(running(model, mode, *caches, **ENGINE))
        engines["off"].scheduler.connector.store.files._cipher = lambda handle: NoCipher()
        results = {name: x for tier in ("ram", "disk") for name, x in revives(engines, tier)}
        return results | {"shared_prefix": shared_prefix(engines["sealed"])}
