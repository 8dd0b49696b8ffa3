"""Rotating, erasing, revoking and suspending in mid-stream, while other tenants see nothing."""

import pytest

from tests.stress.stage import REVOKED, SUSPENDED, WITHDRAWN

pytestmark = pytest.mark.stress


def orders_in_mid_stream(stage, length):
    for customer, proxied in zip(stage.tenants, (False, True), strict=False):
        users, bans = stage.users_of(customer), []

        def ending(order, subject, user=users[proxied], bans=bans):
            return stage.ask(
                user, length=length, midway=lambda: bans.append(order(subject))
            ).outcome

        with stage.fault("rotate", WITHDRAWN, users=users):
            assert ending(stage.rotate, customer) == WITHDRAWN
        with stage.fault("erase", WITHDRAWN, users=users):
            assert ending(stage.erase, customer) == stage.ask(users[0]).outcome == WITHDRAWN
            bans.pop().end()
            customer.tenant.start()
        with stage.fault("suspend", SUSPENDED, users=users):
            assert ending(stage.suspend, customer) == stage.ask(users[0]).outcome == SUSPENDED
            bans.pop().end()
            stage.unsuspend(customer)
        leaver = stage.new_user(customer, proxied)
        stage.oracle.excuse([leaver], REVOKED)
        assert ending(stage.revoke, leaver, leaver) == stage.ask(leaver).outcome == REVOKED


def test_over_the_stub(stage):
    for _ in range(3):
        orders_in_mid_stream(stage, 5000)
    stage.assert_sound()


def test_over_the_real_engine(make_stage):
    stage = make_stage(real=True)
    orders_in_mid_stream(stage, 300)
    stage.assert_sound()
