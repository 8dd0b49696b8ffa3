"""A disk that fills up, and files that are damaged."""

import os
import random
import shutil
import sqlite3
from contextlib import closing, contextmanager, suppress

import httpx2
import pytest

from keyturn.errors import ApiError
from tests.stress.exchanges import CUT, OK
from tests.stress.oracle import hit
from tests.stress.stage import DOWN, NO_STATE, REVOKED, WITHDRAWN, text
from tests.support.appliance import eventually

pytestmark = pytest.mark.stress


def database(stage):
    return stage.appliance.home.path / "state/appliance.db"


def empty_the_log(stage):
    """Or SQLite would write over its log's old pages, and read none from the file itself."""
    with closing(sqlite3.connect(database(stage))) as db:
        eventually(lambda: not db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0])


@contextmanager
def filled(disk):
    """Gives the way to take what has come free since."""
    with (disk / "filler").open("wb", buffering=0) as filler:

        def top_up():
            with suppress(OSError):
                for _ in range(shutil.disk_usage(disk).total // 4096):
                    filler.write(bytes(4096))

        top_up()
        yield top_up
    (disk / "filler").unlink()


def test_a_full_disk_refuses_orders_and_keeps_usage_and_revocations(small_disk, make_stage):
    stage = make_stage(disk=small_disk)
    customer, leaver = stage.tenants[0], stage.new_user(stage.tenants[0])
    stage.oracle.excuse([leaver], REVOKED, CUT)
    empty_the_log(stage)
    with filled(small_disk) as top_up:
        eventually(lambda: "usage waits in memory" in stage.appliance.log)
        with pytest.raises(ApiError) as refusal:
            stage.suspend(customer)
        assert refusal.value.code == NO_STATE
        assert stage.ask(leaver).outcome == OK
        stage.revoke(leaver)
        with stage.fault("kill engine", DOWN, WITHDRAWN):
            stage.process("engine").kill()
        assert stage.ask(leaver).outcome == REVOKED
    eventually(lambda: "usage is on disk again" in stage.appliance.log)

    stage.pause()  # a killed gateway would lose the usage that waits in its memory
    with stage.fault("restart on a full disk", CUT, DOWN, NO_STATE), filled(small_disk) as top_up:
        stage.process("worker").kill()
        eventually(lambda: top_up() or stage.ask(stage.users[0]).outcome in (OK, NO_STATE), 60)
        stage.resume(wait=False)
    assert stage.ask(leaver).outcome == REVOKED
    stage.assert_sound()


@pytest.mark.parametrize("spared", [0, 4096], ids=["all of it", "all but its first page"])
def test_a_damaged_state_fails_closed_until_it_is_restored(stage, tmp_path, spared):
    appliance, path = stage.appliance, database(stage)
    stage.pause()
    appliance.operator("backup", tmp_path / "backup")
    empty_the_log(stage)
    with path.open("r+b") as file:
        file.seek(spared)
        file.write(random.Random(0).randbytes(path.stat().st_size - spared))

    with stage.fault("restore", NO_STATE, CUT, DOWN, WITHDRAWN, REVOKED):
        stage.resume(wait=False)
        assert {stage.ask(user).outcome for user in stage.users} == {NO_STATE}
        stage.process("gateway").kill()
        eventually(lambda: "cannot use" in appliance.log, 120)
        health = httpx2.get(f"{appliance.url}/healthz", verify=False, timeout=60)
        assert (health.status_code, health.json()["error"]["code"]) == (503, NO_STATE)
        assert stage.ask(stage.users[1]).outcome == DOWN

        appliance.stop()
        path.parent.rename(tmp_path / "damaged")
        appliance.start().operator("restore", tmp_path / "backup")
    stage.assert_sound()


def flip(path, other):
    with path.open("r+b") as file:
        place = random.randrange(max(1, path.stat().st_size))
        os.pwrite(file.fileno(), bytes(b ^ 64 for b in os.pread(file.fileno(), 1, place)), place)


DAMAGES = {
    "flipped": flip,
    "cut short": lambda path, other: os.truncate(path, path.stat().st_size // 2),
    "swapped": lambda path, other: path.write_bytes(other.read_bytes()),
    "deleted": lambda path, other: path.unlink(),
}


def test_parked_files_that_are_damaged_or_find_no_room_only_cost_hits(small_disk, make_stage):
    stage = make_stage(real=True, disk=small_disk)
    user, flooder = stage.new_user(stage.tenants[0]), stage.new_user(stage.tenants[1])

    def hits_on_return(meanwhile):
        stage.ask(user, prompt := text(random.random()), 1)
        for _ in range(10):  # more than the device holds
            stage.ask(flooder, (text(random.random()) * 13)[:500], 1)
        meanwhile()
        return hit(stage.ask(user, prompt, 12))

    def spoil(damage):
        files = list(small_disk.glob("parked/*/*"))
        for path, other in zip(files, files[1:] + files[:1], strict=True):
            with suppress(FileNotFoundError):
                damage(path, other)

    assert hits_on_return(lambda: None)
    for name, damage in DAMAGES.items():
        assert not hits_on_return(lambda damage=damage: spoil(damage)), name
    with filled(small_disk) as top_up:
        hits_on_return(top_up)
    assert eventually(lambda: hits_on_return(lambda: None), 120)
    assert len(stage.appliance.pids("engine")) == 1
    stage.assert_sound()
