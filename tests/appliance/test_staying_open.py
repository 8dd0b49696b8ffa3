"""Neither those who keep the gateway waiting nor a damaged state leave others without an answer."""

from contextlib import ExitStack, closing
from select import select

import httpx2
import pytest

from keyturn.protocol.limits import VISIT
from tests.support.appliance import Appliance, answers, eventually
from tests.support.models import placeholder_model
from tests.support.nuisances import UNVERIFIED, connect, head

UNFINISHED = head("/v1/tenant", VISIT.size)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    patches = ["stub_engine", "lobbies.small"]
    with closing(Appliance(folder, placeholder_model(folder / "m"), patches)) as made:
        yield made.start()


def health(appliance, seconds=30):
    return httpx2.get(f"{appliance.url}/healthz", verify=UNVERIFIED, timeout=seconds)


@pytest.mark.parametrize("sent", [None, b"POST /", UNFINISHED], ids=["handshake", "head", "body"])
def test_those_who_never_finish_make_room_for_a_newcomer(small, sent):
    (patient := small.folder / "patient").touch()
    with ExitStack() as crowd:
        for _ in range(20):
            crowd.enter_context(connect(small, tls=bool(sent))).sendall(sent or b"")
        with pytest.raises(httpx2.TimeoutException):  # the control
            health(small, 0.3)
        patient.unlink()
        assert health(small).is_success


def test_unfinished_bodies_cannot_fill_the_memory(small):
    most = b" " * (VISIT.size * 3 // 4)
    with connect(small, seconds=30) as first, connect(small, seconds=30) as second:
        first.sendall(UNFINISHED + most)
        with httpx2.Client(base_url=small.url, verify=UNVERIFIED) as kept_alive:
            for _ in range(3):  # what a connection has finished does not count against it
                assert kept_alive.post("/v1/tenant", content=b" " * 200_000).status_code == 400
        assert select([first], [], [], 0) == ([], [], [])
        second.sendall(UNFINISHED + most)
        assert first.recv(12) == b"HTTP/1.1 408"
        second.sendall(b" " * (VISIT.size - len(most)))
        assert second.recv(12) == b"HTTP/1.1 400"


def test_a_gateway_that_restarts_on_a_damaged_state_says_so_until_it_is_mended(small):
    state = small.home.path / "state"
    sound = state.rename(small.folder / "sound")
    state.mkdir()
    (state / "appliance.db").write_bytes(b"damaged" * 1000)
    small.kill("gateway")
    refusal = health(small)
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (503, "state_unavailable")
    assert "appliance.db: file is not a database" in small.log
    state.rename(small.folder / "damaged"), sound.rename(state)
    eventually(lambda: answers(small.url))
