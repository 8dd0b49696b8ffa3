"""SIGKILL and SIGTERM, each in mid-stream."""

import pytest

from tests.stress.exchanges import CUT, OK
from tests.stress.stage import DOWN, REVOKED, SUSPENDED, WITHDRAWN
from tests.support.appliance import eventually

pytestmark = pytest.mark.stress

ENDINGS = {
    "engine": (DOWN, WITHDRAWN),
    "core": (DOWN, WITHDRAWN),
    "gateway": (CUT, DOWN),
    "worker": (CUT, DOWN),
}


def kill_in_mid_stream(stage, part, user):
    with stage.fault(f"kill {part}", *ENDINGS[part]):
        return stage.ask(user, length=300, midway=stage.process(part).kill).outcome


def test_killing_each_part_again_and_again(stage):
    direct, proxied = stage.users[:2]
    for user in (direct, proxied):
        assert kill_in_mid_stream(stage, "engine", user) == DOWN
        # A worker outlives its killed parent by a moment.
        assert kill_in_mid_stream(stage, "gateway", user) in (CUT, DOWN, OK)
        assert kill_in_mid_stream(stage, "worker", user) == (CUT if user is direct else DOWN)
    with stage.fault("kill proxy", CUT, users=stage.users[1::2]):
        assert stage.ask(proxied, length=300, midway=stage.proxy.kill).outcome == CUT
        stage.start_proxy()  # as its service manager would
    with stage.fault("kill both", CUT, DOWN, WITHDRAWN):
        stage.process("engine").kill(), stage.process("worker").kill()
    stage.assert_sound()


def test_an_order_outlasts_a_kill_just_after_its_acknowledgement(stage):
    first, second, third, _ = stage.tenants
    barred = [*stage.users_of(first), *stage.users_of(second), stage.users_of(third)[0]]
    served = [user for user in stage.users if user not in barred]
    stage.oracle.excuse(barred, CUT, DOWN, SUSPENDED, REVOKED, WITHDRAWN)
    orders = (stage.suspend, first), (stage.erase, second), (stage.revoke, barred[-1])
    for order, subject in orders:
        with stage.fault("kill both", CUT, DOWN, WITHDRAWN, awaiting=served):
            worker, engine = stage.process("worker"), stage.process("engine")
            order(subject)
            worker.kill(), engine.kill()
    assert not any(stage.ask(user).text for user in barred)
    stage.assert_sound()


def test_sigterm_drains_streams(stage):
    appliance, (direct, proxied) = stage.appliance, stage.users[:2]
    with stage.fault("stop proxy", CUT, users=stage.users[1::2]):
        assert stage.ask(proxied, length=800, midway=stage.proxy.terminate).outcome == OK
        assert stage.proxy.wait(30) == 0
        stage.start_proxy()
    with stage.fault("stop appliance", CUT, DOWN, WITHDRAWN):
        parts = stage.process("supervisor").children(recursive=True)
        assert stage.ask(direct, length=800, midway=appliance.process.terminate).outcome == OK
        assert appliance.process.wait(30) == 0
        eventually(lambda: not any(part.is_running() for part in parts))
        appliance.start()
    assert not [each for each in stage.oracle.exchanges if each.text and each.failed]
    stage.assert_sound()


def test_killing_the_real_engine_and_its_core(make_stage):
    stage = make_stage(real=True)
    assert kill_in_mid_stream(stage, "core", stage.users[0]) == DOWN
    assert kill_in_mid_stream(stage, "engine", stage.users[1]) in (DOWN, OK)
    assert len(list((stage.appliance.home.path / "parked").iterdir())) <= 1
    stage.assert_sound()
