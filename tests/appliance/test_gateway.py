import json
import re
import socket
import ssl
import time

import httpx2
import openai
import pytest
import yaml

from keyturn.gateway.app import create_app
from keyturn.gateway.schemas import Chat, Completion
from keyturn.gateway.state import State
from keyturn.runtime import Runtime
from tests.support import openapi
from tests.support.appliance import eventually
from tests.support.customers import Customer

CHAT, TEXT = Chat.route, Completion.route
ENGINE_ONLY = """vllm_xargs request_id session_id priority kv_transfer_params
    ec_transfer_params prompt_embeds mm_payload mm_processor_kwargs media_io_kwargs chat_template
    chat_template_kwargs prompt_logprobs use_beam_search structured_outputs""".split()  # noqa: SIM905


def refusal(response):
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "code", "param"}
    return response.status_code, error["param"]


@pytest.mark.parametrize("route", [CHAT, TEXT])
@pytest.mark.parametrize("field", [*ENGINE_ONLY, "functions", "audio"])
def test_an_unsupported_field_is_named(appliance, token, route, field):
    response = appliance.post(token, route, **{field: "x"})
    assert refusal(response) == (400, field)
    assert f"`{field}` is not supported" in response.text


def test_only_listed_fields_and_no_headers_reach_the_engine(appliance, token):
    headers = {"x-request-id": "1", "x-vllm-priority": "1", "endpoint-load-metrics-format": "JSON"}
    echoed = {"role": "assistant", "content": "x", "refusal": None, "tool_calls": []}
    fields = {"user": "ann", "metadata": {"a": "b"}, "store": False, "tools": None, "seed": 7}
    seen = appliance.post(token, CHAT, headers, messages=[echoed], **fields).json()
    engines_own = "cache_salt", "vllm_xargs", "request_id"
    assert seen["body"].keys() == {"model", "messages", "seed", *engines_own}
    assert seen["body"]["request_id"] != "1"
    assert seen["body"]["messages"] == [{"role": "assistant", "content": "x", "tool_calls": []}]
    assert not seen["headers"].keys() & {*headers, "authorization"}


@pytest.mark.parametrize("route", [CHAT, TEXT])
@pytest.mark.parametrize("field", ["cache_salt", "prompt_cache_key"])
def test_a_callers_salt_gives_it_a_partition(appliance, token, route, field):
    def partition(salt):
        return appliance.post(token, route, **{field: salt}).json()["body"]["cache_salt"]

    assert len({*map(partition, [None, "a", "a", "\u00e9" * 1024])}) == 3


@pytest.mark.parametrize("route", [TEXT, "/v1/evidence", "/v1/tenant", "/v1/operator"])
def test_unreadable_and_oversized_bodies(appliance, token, route):
    def post(content):
        headers = {"authorization": f"Bearer {token}", "connection": "close"}
        return refusal(appliance.http.post(route, content=content, headers=headers))[0]

    for body in (b"", b"[]", b"\xff\xfe", b'{"prompt": "\\ud800"}'):
        assert post(body) == 400
    assert post(b"[" * 1000) == (400 if route == TEXT else 413)
    assert post(b" " * (9 << 20)) == 413
    assert post(iter([b"{}", *[b" " * (1 << 20)] * 9])) == 413


def test_routes_are_closed_but_for_the_documented_ones(appliance, token, tmp_path):
    (runtime,) = appliance.temporary.iterdir()
    rules = create_app(Runtime(runtime), b"", State(tmp_path)).url_map.iter_rules()
    routes = {(re.sub("<.*>", "{model}", rule.rule), min(rule.methods)) for rule in rules}
    documented = {
        (path, method.upper()): operation.get("security") == []
        for path, operations in yaml.safe_load(openapi.FILE.read_text())["paths"].items()
        for method, operation in operations.items()
    }
    assert routes == documented.keys()
    public = {path for (path, _), is_public in documented.items() if is_public}
    assert public == {"/healthz", "/v1/evidence", "/v1/tenant", "/v1/operator"}
    for path, method in routes:
        assert path in public or refusal(appliance.http.request(method, path))[0] == 401

    hidden = "/invocations /tokenize /v1/completions/ /v1//completions /visit /release-key /pooling"
    for path in [*hidden.split(), "/adapters", "/admission"]:
        for method in ("GET", "POST", "OPTIONS"):
            for headers in ({}, {"authorization": f"Bearer {token}"}):
                assert refusal(appliance.http.request(method, path, headers=headers))[0] == 404


def test_the_openapi_file_follows_the_models():
    assert openapi.FILE.read_text() == openapi.current(), "run `python -m tests.support.openapi`"


def test_a_route_that_is_not_served_names_the_alternative(appliance, token):
    client = appliance.openai(token)
    misplaced = client.with_options(base_url=appliance.url)
    for ask, alternative in [
        (lambda: client.responses.create(model="m", input="a"), "chat.completions.create"),
        (lambda: client.embeddings.create(model="m", input="a"), "embedding model on your own"),
        (lambda: client.images.generate(prompt="a"), "only text"),
        (lambda: client.models.delete("m"), "keyturn tenant adapter remove"),
        (client.chat.completions.list, "keep the answer"),
        (client.fine_tuning.jobs.list, "keyturn tenant adapter add"),
        (client.batches.list, "POST /v1/chat/completions for each"),
        (misplaced.models.list, "must end in /v1"),
    ]:
        with pytest.raises(openai.NotFoundError, match=alternative):
            ask()
    assert "heron" not in appliance.http.get("/v1/heron").text


def test_a_huge_n_is_refused_at_once_and_not_billed(appliance, monkeypatch):
    customer = Customer(appliance, monkeypatch)
    response = customer.post(prompt="fog", max_tokens=1, n=3_000_000)
    assert refusal(response) == (400, "n") and response.elapsed.total_seconds() < 1
    assert not customer.rows()
    assert customer.post(prompt="fog", max_tokens=1, n=3).is_success
    assert customer.used() == (1, 0, 1, 3)


def test_aliases_are_listed_and_served(make_appliance):
    appliance = make_appliance()
    settings = appliance.home.path / "appliance.toml"
    settings.write_text(settings.read_text().replace("# aliases =", "aliases ="))
    token = appliance.start().onboard("acme")
    assert [model.id for model in appliance.openai(token).models.list()] == ["m", "gpt-4o-mini"]
    assert appliance.post(token, CHAT, model="gpt-4o-mini").is_success
    assert refusal(appliance.post(token, CHAT, model="gpt-4o")) == (404, "model")


def test_models(appliance, token):
    client = appliance.openai(token)
    assert [model.id for model in client.models.list()] == ["m"]
    assert client.models.retrieve("m").id == "m"
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("org/other")
    assert refusal(appliance.post(token, model="other")) == (404, "model")


@pytest.mark.parametrize("script", ["cut", "unfinished", "error", "abort"])
def test_a_broken_stream_raises_and_quotes_nothing(appliance, token, script):
    stream = appliance.openai(token).completions.create(model="m", prompt=script, stream=True)
    with pytest.raises(openai.APIError, match="The engine is starting or has failed"):
        for chunk in stream:
            assert chunk.choices[0].finish_reason is None


def test_a_whole_stream_does_not(appliance, token):
    stream = appliance.openai(token).completions.create(model="m", prompt="hi", stream=True)
    assert [chunk.choices[0].finish_reason for chunk in stream] == [None, None, None, "stop"]


def test_an_engines_error_is_not_passed_on(appliance, token):
    response = appliance.post(token, prompt="error")
    assert refusal(response)[0] == 503 and "another tenant" not in response.text


def test_control_unfiltered_errors_quote_another_tenant(make_appliance):
    careless = make_appliance("unfiltered_errors").start()
    token = careless.onboard("acme")
    for stream in (False, True):
        assert "another tenant" in careless.post(token, prompt="error", stream=stream).text


def abandon(appliance, token, stream):
    """Leave a request on which the engine is silent. Returns a count of running requests."""
    request = appliance.request(token, prompt="silent", stream=stream)
    request.extensions["timeout"]["read"] = 0.5
    with pytest.raises(httpx2.ReadTimeout):
        appliance.http.send(request)
    return lambda: appliance.post(token).json()["running"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_stops_the_generation(appliance, token, stream):
    running = abandon(appliance, token, stream)
    eventually(lambda: running() == 0, 5)


def test_control_without_the_watch_it_runs_on(make_appliance):
    careless = make_appliance("no_disconnect_watch").start()
    token = careless.onboard("acme")
    abandon(careless, token, stream=False)
    running = abandon(careless, token, stream=True)
    time.sleep(1)
    assert running() == 2
    careless.kill("engine")


def test_a_stream_that_the_engine_refuses_gets_a_400(appliance, token):
    response = appliance.post(token, prompt="refused", stream=True, max_tokens=0)
    assert refusal(response) == (400, "a")


def test_malformed_http_is_refused_in_shape_and_not_logged(appliance):
    context = ssl._create_unverified_context()
    with context.wrap_socket(socket.create_connection(("127.0.0.1", appliance.port))) as tls:
        tls.sendall(b"GET / HTTP/1.1\r\nBearer heron-4471\r\n\r\n")
        assert b'"code": "invalid_request"' in tls.recv(1000)
    assert not appliance.files_holding(b"heron-4471")


@pytest.mark.parametrize(("patches", "logged"), [((), False), (["open_logs"], True)])
def test_a_gateways_traceback_holds_no_prompt(make_appliance, patches, logged):
    appliance = make_appliance("failing_gateway", *patches).start()
    response = appliance.post(appliance.onboard("acme"), prompt="heron-4471")
    assert refusal(response)[0] == 500 and "heron" not in response.text
    assert "RuntimeError" in appliance.log
    assert bool(appliance.files_holding(b"heron-4471")) is logged


def test_structure_is_limited_and_text_is_not_counted(appliance, token):
    assert refusal(appliance.post(token, CHAT, metadata={"a": [[]] * 30_000}))[0] == 413
    assert refusal(appliance.post(token, prompt=[1] * 400_000))[0] == 413
    assert appliance.post(token, prompt='[{,:"\\' * 400_000).status_code == 200
    unknown = json.dumps(dict.fromkeys(range(30_000), 0))
    assert refusal(appliance.http.post("/v1/tenant", content=unknown))[0] == 413
