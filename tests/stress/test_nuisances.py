"""Stalled readers, trickled requests and floods. No other request may fail."""

import json
import time
from contextlib import ExitStack, suppress

import httpx2
import pytest

from keyturn.gateway.server import MAX_CONNECTIONS
from keyturn.protocol import limits
from tests.stress.exchanges import OK
from tests.support import nuisances
from tests.support.appliance import eventually

pytestmark = pytest.mark.stress

MIB = 1 << 20


def newcomer_waits(stage):
    """The seconds that a new connection takes to be answered."""
    began = time.monotonic()
    assert httpx2.get(f"{stage.appliance.url}/healthz", verify=False, timeout=60).is_success
    return time.monotonic() - began


def test_a_flood_of_the_routes_that_need_no_token(stage):
    with nuisances.flood(stage.appliance) as seen:
        for _ in range(10):
            stage.wait_for_service()
            stage.tenants[0].tenant.release()
    print(dict(seen))
    assert {"/healthz", "/v1/evidence", 400, 401, 404} <= seen.keys() and 500 not in seen
    stage.assert_sound()


def test_stalled_readers_hold_up_nobody_and_their_slots_come_back(stage):
    user, parts = stage.users[0], [stage.process("worker"), stage.process("engine")]
    assert stage.ask(user, length=1000, midway=lambda: time.sleep(5)).outcome == OK
    staller = stage.new_user(stage.new_tenant())
    body = json.dumps({"model": "m", "prompt": "flood", "max_tokens": 1, "stream": True})
    with ExitStack() as stalled:
        for _ in range(32):
            connection = stalled.enter_context(nuisances.connect(stage.appliance))
            connection.sendall(nuisances.head("/v1/completions", len(body), staller.token))
            connection.sendall(body.encode())
            assert connection.recv(12) == b"HTTP/1.1 200"
        assert stage.appliance.outcome(staller.token) == "rate_limit_exceeded"
        time.sleep(5)  # until every buffer on the way is full
        before = sum(part.memory_info().rss for part in parts)
        time.sleep(5)
        stage.wait_for_service()
        assert sum(part.memory_info().rss for part in parts) - before < 32 * MIB
    eventually(lambda: stage.appliance.outcome(staller.token) == "ok")
    stage.assert_sound()


def test_more_silent_and_trickling_connections_than_the_gateway_takes(stage):
    beginnings = b"", b"POST /v1/ev", nuisances.head("/v1/tenant", 1000)
    with ExitStack() as crowd:
        tricklers = [crowd.enter_context(nuisances.connect(stage.appliance)) for _ in range(300)]
        for number, connection in enumerate(tricklers):
            connection.sendall(beginnings[number % 3])
        for _ in range(MAX_CONNECTIONS):
            crowd.enter_context(nuisances.connect(stage.appliance, tls=False))
        waits = []
        for _ in range(3):
            for connection in tricklers:
                with suppress(OSError):
                    connection.sendall(b"x")
            waits.append(newcomer_waits(stage))
        print("a newcomer waited", *(f"{seconds:.1f} s" for seconds in waits))
        assert max(waits) < 20
    stage.wait_for_service()
    stage.assert_sound()


def test_unfinished_bodies_of_twice_the_memory_that_there_is(stage):
    room = 384 * MIB
    stage.cap_memory("worker", room)
    size = limits.VISIT.size
    with ExitStack() as crowd:
        senders = []
        for _ in range(2 * room // size):
            senders.append(crowd.enter_context(nuisances.connect(stage.appliance)))
            senders[-1].sendall(nuisances.head("/v1/tenant", size) + b" " * (size - 1))
        answers = {sender.recv(12) for sender in senders[: len(senders) // 2]}
        stage.wait_for_service()
    assert answers == {b"HTTP/1.1 408"} and "MemoryError" not in stage.appliance.log
    stage.assert_sound()
