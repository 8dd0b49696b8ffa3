"""Usage and metrics, through the gateway and the commands."""

import csv
import json
import os
import signal
from contextlib import suppress
from itertools import islice
from pathlib import Path

import httpx2
import openai
import pytest

from keyturn.client import operator, usage
from keyturn.gateway.metering import UNRECORDED_TOKENS
from keyturn.protocol.usage import MetricsToken
from tests.support.appliance import eventually
from tests.support.crowds import assert_charged_as_delivered
from tests.support.customers import ALWAYS, Customer, metric

MARKER = "heron-4471"


@pytest.fixture
def acme(appliance, monkeypatch):
    return Customer(appliance, monkeypatch)


@pytest.fixture
def as_operator(appliance, keyturn):
    place = "--url", appliance.url, "--policy", appliance.policy
    return lambda *arguments, **options: keyturn("operator", *arguments, *place, **options)


def events(response):
    return filter(None, response.iter_lines())


def test_200_users_at_once_are_charged_what_they_were_delivered(appliance, monkeypatch):
    """The stub answers none of them until all 200 have reached it."""
    assert_charged_as_delivered(appliance, monkeypatch, lambda *texts: len(" ".join(texts).split()))


def test_a_zero_that_another_field_overrides_gets_nothing_for_free(acme):
    answer = acme.post("/v1/chat/completions", max_tokens=0, max_completion_tokens=9).json()
    assert answer["usage"]["completion_tokens"] == 9 and acme.used() == (1, 0, 1, 9)


def test_a_client_that_leaves_early_is_charged(appliance, acme):
    with acme.stream(prompt="endless", max_tokens=0) as response:
        assert len(list(islice(reading := events(response), 15))) == 15
        assert acme.used()[:3] == (1, 0, 1) and next(reading)  # in flight, it is no failure
    eventually(lambda: acme.used()[1])
    requests, failed, prompt, completion = acme.used()
    assert (requests, failed, prompt) == (1, 1, 1) and completion >= 16


@pytest.mark.parametrize("script", ["cut", "unfinished", "one short", "error", "abort"])
def test_a_stream_that_ends_early_raises_and_is_recorded_as_a_failure(appliance, acme, script):
    create = appliance.openai(acme.token).completions.create
    with pytest.raises(openai.APIError) as failure:
        list(create(model="m", prompt=script, n=2, stream=True))
    assert failure.value.code == "engine_unavailable"
    assert acme.used() == (1, 1, len(script.split()), 6)


def test_an_engines_failure_before_any_token_costs_none(acme):
    assert acme.post(prompt="error").status_code == 503
    assert acme.used() == (1, 1, 0, 0)


def test_the_tenant_sees_its_users_names_and_the_operator_does_not(
    appliance, acme, keyturn, as_operator
):
    formula = '=HYPERLINK("x"), Zo\u00eb'
    tokens = [acme.token_for(name) for name in (formula, MARKER, MARKER)]
    for token in (*tokens, acme.token, acme.token_for("of old", label=None)):
        appliance.post(token, prompt="a b")

    def own(*options):
        return keyturn("tenant", "usage", acme.name, "--from", "yesterday", *options)

    report = json.loads(own("--json"))
    seen = [(row["user"], bool(row["pseudonym"]), row["total_tokens"]) for row in report["usage"]]
    assert seen == [("", False, 5), ("", True, 5), (formula, True, 5), (MARKER, True, 10)]
    assert report["total"]["total_tokens"] == 25
    (old,) = json.loads(own("--json", "--user", "of old"))["usage"]
    assert old == report["usage"][1] | {"user": "of old"}
    cells = list(csv.DictReader(own("--csv").splitlines()))
    assert [row["user"] for row in cells] == ["", "", f"'{formula}", MARKER]
    assert own().splitlines()[-1].split() == ["(all)", "-", "5", "0", "10", "15", "25"]
    assert (
        json.loads(keyturn("tenant", "usage", acme.name, "--to", "2020-01", "--json"))["usage"]
        == []
    )

    def operators(*options):
        text = as_operator("usage", "--from", "yesterday", "--csv", *options)
        assert MARKER not in text
        return [row for row in csv.DictReader(text.splitlines()) if row["tenant"] == acme.name]

    assert [row["total_tokens"] for row in operators()] == ["25"]
    pseudonyms = {row["pseudonym"] for row in report["usage"]}
    assert {row["pseudonym"] for row in operators("--by-user")} == pseudonyms
    assert not appliance.files_holding(MARKER.encode())
    assert appliance.files_holding(max(pseudonyms).encode())  # control: the search reads the state


def test_usage_is_the_key_files_to_read_even_while_suspended(appliance, token, acme, as_operator):
    appliance.post(token)  # another tenant's
    acme.post()
    as_operator("suspend", acme.name)
    assert acme.post().status_code == 403 and acme.used() == (1, 0, 1, 3)
    headers = {"authorization": f"Bearer {token}"}
    query = {"start": 0, "end": 3600}
    assert appliance.http.post("/v1/tenant/usage", json=query, headers=headers).status_code == 403


def test_metrics_are_for_the_operator_and_hold_nothing_of_a_callers(
    appliance, acme, keyturn, as_operator
):
    def scrape(token):
        return appliance.http.get("/metrics", headers={"authorization": f"Bearer {token}"})

    series = 'keyturn_tokens_total{kind="completion",plan="default"}'
    before, marked = metric(appliance, series), acme.token_for(MARKER)
    failing = {"model": MARKER}, {MARKER: 1}, {"prompt": MARKER, "max_tokens": 1 << 24}
    for fields in (*failing, {"prompt": ["error", MARKER]}):
        assert appliance.post(marked, **fields).status_code >= 400
    for route in (f"/{MARKER}", f"/v1/models/{MARKER}"):
        assert appliance.post(marked, route).status_code == 404
    appliance.post(marked, prompt=MARKER)

    text = scrape(keyturn("operator", "metrics-token").strip()).text
    assert f"{series} {before + 3}" in text and "keyturn_engine_up 1.0" in text
    assert MARKER not in text and acme.name not in text and "cache" not in text
    assert not appliance.files_holding(MARKER.encode())
    assert json.loads(as_operator("metrics", "--json"))[series] == before + 3

    forged = MetricsToken(exp=1 << 40).sign(acme.tenant.store.read().identity)
    others = "x", acme.token, forged, usage.metrics_token(-5), operator.invite("a", "b", 60)
    assert {scrape(token).status_code for token in others} == {401}
    assert appliance.outcome(usage.metrics_token(60)) == "invalid_api_key"


def test_usage_survives_kill_9(make_appliance, monkeypatch):
    appliance = make_appliance().start()
    acme = Customer(appliance, monkeypatch)

    def recorded():
        rows = usage.of_everyone(appliance.url, appliance.policy, ALWAYS)
        return list(usage.total(rows).values())[:4]

    for part in ("gateway", "engine"):
        before = recorded()
        with acme.stream(prompt="endless", max_tokens=0) as response:
            reading = events(response)
            delivered = len(list(islice(reading, 50)))
            for stream in (False, True):
                acme.post(prompt="a b", max_tokens=7, stream=stream)
            pid = appliance.pids(part)[-1]
            for worker in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
                os.kill(int(worker), signal.SIGKILL)
            appliance.kill(part)
            with suppress(httpx2.TransportError):
                for event in reading:
                    delivered += "choices" in event
        appliance.wait_until_healthy()
        *counts, completion = (now - then for now, then in zip(recorded(), before, strict=True))
        assert counts == [3, 1, 5]
        lost = 14 + delivered - completion
        assert lost < UNRECORDED_TOKENS if part == "gateway" else lost == 0
