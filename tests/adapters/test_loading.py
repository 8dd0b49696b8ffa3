"""Adapters come into the worker's RAM on demand, and leave it only when no request runs on them."""

import asyncio
import threading
from functools import partial
from types import SimpleNamespace

from fastapi import FastAPI
from hypothesis import given
from hypothesis import strategies as st

from keyturn.engine import routes
from keyturn.engine.adapters import library, uploads
from keyturn.engine.adapters.residents import Residents
from keyturn.errors import ApiError
from keyturn.protocol.frames import GRANT
from keyturn.protocol.record import record_digest
from keyturn.protocol.visit import PLAN_HEADER, RECORD_HEADER, TENANT_HEADER
from tests.support.adapters import tensors, upload
from tests.support.libraries import Owner, are_scaled

THIRD = {"wide": (8, 20_000)}  # of a MiB


def test_two_tenants_may_use_one_name_and_a_third_cannot(owner):
    other, third = Owner(owner.engine), Owner(owner.engine)
    owner.add("tone", upload(1))
    other.add("tone", upload(2))
    assert are_scaled(owner.weights("tone"), tensors(1))
    assert are_scaled(other.weights("tone"), tensors(2))
    assert third.outcome("tone") == "model_not_found"
    other.remove("tone")
    assert [owner.outcome("tone"), other.outcome("tone")] == ["ok", "model_not_found"]


def test_a_running_request_ends_on_the_weights_that_it_began_with(owner):
    held, run = owner.engine.worker.adapters, owner.engine.run
    owner.add("tone", upload(1))
    old = run((request := owner.lending("tone")).__aenter__())
    owner.add("tone", upload(2))
    assert are_scaled(owner.weights("tone"), tensors(2)) and are_scaled(
        held[old.number], tensors(1)
    )
    run(request.__aexit__(None, None, None))
    run(asyncio.sleep(0.01))
    assert old.number not in held


def test_more_adapters_than_ram_take_turns_and_requests_share_a_load(boot):
    owner = Owner(boot(modules=THIRD, ram_mib=2))
    worker, weights = owner.engine.worker, [tensors(seed, modules=THIRD) for seed in range(7)]
    for seed, each in enumerate(weights):
        owner.add(f"n{seed}", upload(each))

    async def request(seed):
        async with owner.lending(f"n{seed}") as loaded:
            await asyncio.sleep(0.01)
            assert are_scaled(worker.adapters[loaded.number], weights[seed])
            return len(worker.adapters)

    async def together():
        return await asyncio.gather(*map(request, [*range(7)] * 3))

    assert max(owner.engine.run(together())) == 3 and worker.loads == 7


def is_loaded_beside(*others):
    """Each has a tenant, a name and its request's seconds, and takes a quarter of the RAM."""

    async def run():
        ram = Residents(4, lambda _: asyncio.sleep(0))

        async def request(tenant, name, seconds):
            async with ram.holding(tenant, name, partial(ram.make_room, size=1)):
                await asyncio.sleep(seconds)

        tasks = [asyncio.create_task(request(*each)) for each in (*others, ("late", "x", 0))]
        done, _ = await asyncio.wait(tasks[-1:], timeout=0.5)
        return bool(done)

    return asyncio.run(run())


def test_one_tenants_long_requests_leave_ram_for_the_others():
    assert is_loaded_beside(*[("hog", name, 3600) for name in "abcdefgh"])
    assert not is_loaded_beside(*[(name, name, 3600) for name in "abcd"])  # control


def test_a_load_does_not_wait_for_one_long_request_while_other_room_comes_free(monkeypatch):
    others = ("slow", "a", 3600), *[(name, name, 0.01) for name in "bcd"]
    monkeypatch.setattr("keyturn.engine.adapters.residents.DRAIN_SECONDS", 0.02)
    assert is_loaded_beside(*others)
    monkeypatch.setattr("keyturn.engine.adapters.residents.DRAIN_SECONDS", 3600)  # control
    assert not is_loaded_beside(*others)


def test_a_large_adapter_reaches_the_worker_in_parts(owner, monkeypatch):
    monkeypatch.setattr(library, "BATCH_BYTES", 2048)
    owner.add("tone")
    assert are_scaled(owner.weights("tone"), tensors()) and owner.engine.worker.parts > 2


def test_a_hung_disk_fails_only_the_requests_that_need_it(owner, monkeypatch):
    for name in "warm", "cold":
        owner.add(name)
    owner.weights("warm")
    back = threading.Event()
    with monkeypatch.context() as patch:
        patch.setattr(library, "DISK_SECONDS", 0.05)
        patch.setattr(owner.engine.library.shelf, "open", lambda *_: back.wait(30))
        assert [owner.outcome("cold"), owner.outcome("warm")] == ["state_unavailable", "ok"]
    back.set()
    assert owner.outcome("cold") == "ok"


def test_a_request_that_waits_for_its_adapter_ends_when_its_client_leaves(owner, monkeypatch):
    owner.add("tone")
    ram, body = owner.engine.library._residents, b'{"model": "tone"}'
    monkeypatch.setattr(ram, "make_room", lambda *_: asyncio.Event().wait())
    routes.attach(app := FastAPI(), {"/v1/completions": (None, None)})
    app.state.keyring, app.state.is_healthy = owner.engine.keyring, lambda: True
    app.state.adapters = SimpleNamespace(using=owner.engine.library.lending)
    headers = {
        TENANT_HEADER: owner.id,
        RECORD_HEADER: record_digest(owner.engine.keyring.standing(owner.id).record),
        PLAN_HEADER: "{}",
        "content-length": str(len(body) + GRANT.size),
    }
    scope = {"type": "http", "method": "POST", "path": "/v1/completions", "query_string": b""}
    scope["headers"] = [(name.lower().encode(), text.encode()) for name, text in headers.items()]

    async def waiting_before_and_after():
        sent = asyncio.Queue()
        request, counts = asyncio.create_task(app(scope, sent.get, asyncio.Queue().put)), []
        for kind in "http.request", "http.disconnect":
            sent.put_nowait({"type": kind, "body": body})
            await asyncio.wait([request], timeout=0.1), await asyncio.sleep(0.01)
            counts.append(sum(each.users for each in ram._offered.values()))
        return counts

    assert owner.engine.run(waiting_before_and_after()) == [1, 0]


def test_stalled_uploads_are_few_for_a_tenant_and_end_in_time(owner, monkeypatch):
    async def stalled():
        yield b"\x01"
        await asyncio.Event().wait()

    async def together(*tenants):
        sending = (owner.engine.uploads.receive(each, stalled(), 9, 8) for each in tenants)
        return [error.status for error in await asyncio.gather(*sending, return_exceptions=True)]

    with monkeypatch.context() as patch:
        patch.setattr(uploads, "GRACE_SECONDS", 0.05)
        assert owner.engine.run(together(*[owner.id] * 3, "another")) == [408, 408, 429, 408]
    owner.add("tone")


requests = st.tuples(
    st.sampled_from("ab"),
    st.integers(1, 4),  # the adapter, and its size
    st.integers(0, 20),  # turns of the loop until it arrives
    st.sampled_from(["runs", "runs", "leaves", "fails", "replaces", "evicts"]),
)


@given(st.lists(requests, max_size=12))
def test_whatever_requests_do_none_starves_or_loses_its_adapter_and_ram_is_never_overdrawn(plan):
    held, evicted = {}, set()

    async def turns(count):
        for _ in range(count):
            await asyncio.sleep(0)

    async def drop(number):
        await turns(1)
        held.pop(number, None)

    async def request(residents, tenant, size, delay, act):
        async def load(resident):
            await residents.make_room(resident, size)
            held[resident.number] = size
            assert sum(held.values()) <= 5
            await turns(2)
            if act == "fails":
                raise ApiError(404, "adapter_unusable", "")

        await turns(delay)
        if act == "replaces":
            await residents.retain(tenant, {str(size)})
        elif act == "evicts":
            evicted.add(tenant)
            await residents.evict(tenant)
        else:
            if act == "leaves":
                asyncio.get_running_loop().call_soon(asyncio.current_task().cancel)
            async with residents.holding(tenant, str(size), load) as resident:
                await turns(3)
                assert resident.number in held or tenant in evicted

    async def run():
        residents = Residents(5, drop)
        running = (request(residents, *each) for each in plan)
        async with asyncio.timeout(20):
            outcomes = await asyncio.gather(*running, return_exceptions=True)
        await asyncio.gather(*map(residents.evict, "ab"))
        return outcomes

    assert all(isinstance(o, ApiError | asyncio.CancelledError | None) for o in asyncio.run(run()))
    assert not held
