"""Controls: with a defence off, the oracle finds what it is there to find."""

import pytest

from tests.support.appliance import eventually

pytestmark = pytest.mark.stress

LAPSES = {
    "crossed_answers": {"wrong answer"},
    "partitions": {"hit in another's cache, or an erased one"},
    "lost_usage": {"usage lost"},
    "forgotten_orders": {"order lost"},
    "strange_errors": {"error outside the contract", "prompt in an error", "failure without cause"},
}


def findings_with(stage, lapse, requests):
    enough = len(stage.oracle.exchanges) + requests
    (cue := stage.appliance.folder / lapse).touch()
    stage.resume(wait=False)
    eventually(lambda: len(stage.oracle.exchanges) > enough, 300)
    cue.unlink()
    return stage.findings().keys()


def test_each_lapse_brings_its_finding(make_stage):
    stage = make_stage("lapses.on_cue", "crossings.partitions")
    assert not stage.findings()
    for lapse in sorted(LAPSES, key=lambda name: name == "crossed_answers"):  # it mixes up hits too
        before = stage.findings().keys()
        assert findings_with(stage, lapse, 200) - before == LAPSES[lapse], lapse


def test_the_real_engine_under_anothers_key_gives_a_wrong_answer(make_stage):
    stage = make_stage("crossings.keys", real=True)
    assert not stage.findings()
    assert "wrong answer" in findings_with(stage, "keys", 100)
