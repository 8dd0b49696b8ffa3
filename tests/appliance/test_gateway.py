import json
import re
import socket
import ssl
import time
from pathlib import Path

import httpx2
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keyturn.errors import ApiError
from keyturn.gateway.app import create_app
from keyturn.gateway.schemas import Chat, Completion
from keyturn.gateway.state import State
from keyturn.runtime import Runtime
from tests.support.appliance import eventually

CHAT, TEXT = Chat.route, Completion.route
ENGINE_ONLY = """vllm_xargs request_id session_id priority kv_transfer_params
    ec_transfer_params prompt_embeds mm_payload mm_processor_kwargs media_io_kwargs chat_template
    chat_template_kwargs prompt_logprobs use_beam_search structured_outputs""".split()  # noqa: SIM905


def refusal(response):
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "code", "param"}
    return response.status_code, error["param"]


@pytest.mark.parametrize("route", [CHAT, TEXT])
@pytest.mark.parametrize("field", [*ENGINE_ONLY, "tools", "response_format"])
def test_an_unsupported_field_is_named(appliance, token, route, field):
    response = appliance.post(token, route, **{field: "x"})
    assert refusal(response) == (400, field)
    assert f"`{field}` is not supported" in response.text


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": ""}, "prompt.0"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [[]]}, "prompt.0"),
        ({"prompt": ["tide", ""]}, "prompt.1"),
        ({"prompt": [-1]}, "prompt.0.0"),
        ({"n": 3_000_000}, "n"),
        ({"n": 100, "prompt": ["a", "b"]}, "n"),
        ({"temperature": float("nan")}, "temperature"),
        ({"stream": "yes"}, "stream"),
        ({"cache_salt": "x" * 1025}, "cache_salt"),
        ({"prompt_cache_key": "x" * 1025}, "prompt_cache_key"),
        ({"prompt_cache_key": 7}, "prompt_cache_key"),
        (
            {"stream_options": {"continuous_usage_stats": True}},
            "stream_options.continuous_usage_stats",
        ),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages.0.role"),
        (
            {
                "messages": [
                    {"role": "user", "content": [{"type": "image_url", "image_url": {"a": 1}}]}
                ]
            },
            "messages.0.content.0.type",
        ),
        ({"messages": [{"role": "user", "content": "x"}], "store": True}, "store"),
    ],
)
def test_a_bad_value_is_named(appliance, token, fields, param):
    route = CHAT if "messages" in fields else TEXT
    assert refusal(appliance.post(token, route, **fields)) == (400, param)


def test_only_listed_fields_and_no_headers_reach_the_engine(appliance, token):
    headers = {"x-request-id": "1", "x-vllm-priority": "1", "endpoint-load-metrics-format": "JSON"}
    echoed = {"role": "assistant", "content": "x", "refusal": None, "tool_calls": []}
    fields = {"user": "ann", "metadata": {"a": "b"}, "store": False, "tools": None, "seed": 7}
    seen = appliance.post(token, CHAT, headers, messages=[echoed], **fields).json()
    engines_own = "cache_salt", "vllm_xargs", "request_id"
    assert seen["body"].keys() == {"model", "messages", "seed", *engines_own}
    assert seen["body"]["request_id"] != "1"
    assert seen["body"]["messages"] == [{"role": "assistant", "content": "x"}]
    assert not seen["headers"].keys() & {*headers, "authorization"}


@pytest.mark.parametrize("route", [CHAT, TEXT])
@pytest.mark.parametrize("field", ["cache_salt", "prompt_cache_key"])
def test_a_callers_salt_gives_it_a_partition(appliance, token, route, field):
    def partition(salt):
        return appliance.post(token, route, **{field: salt}).json()["body"]["cache_salt"]

    assert len({*map(partition, [None, "a", "a", "\u00e9" * 1024])}) == 3


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["role", "content", "type", "text", "1"]), inner)
    ),
    max_leaves=6,
)


@pytest.mark.parametrize("schema", [Chat, Completion])
@given(data=st.data())
def test_any_body_is_refused_or_passes_on_listed_fields(schema, data):
    good = (
        {"prompt": "x"} if schema is Completion else {"messages": [{"role": "user", "content": ""}]}
    )
    names = st.sampled_from([*schema.model_fields, "vllm_xargs"])
    body = {"model": "m", **good, **data.draw(st.dictionaries(names, json_values, max_size=2))}
    try:
        passed = schema.parse(json.dumps(body).encode()).for_engine()
    except ApiError as error:
        assert error.status == 400 and error.param.split(".")[0] in body
    else:
        assert json.loads(passed).keys() <= schema.model_fields.keys()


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
    routes = {re.sub("<.*>", "{model}", rule.rule): min(rule.methods) for rule in rules}
    documented = (Path(__file__).parents[2] / "docs" / "openapi.yaml").read_text()
    assert routes.keys() == set(re.findall(r"^  (/\S+):$", documented, re.MULTILINE))
    for path in routes.keys() - {"/healthz", "/v1/evidence", "/v1/tenant", "/v1/operator"}:
        assert refusal(appliance.http.request(routes[path], path))[0] == 401

    hidden = "/invocations /tokenize /metrics /v1/completions/ /v1//completions /visit /release-key"
    for path in [*hidden.split(), "/pooling"]:
        for method in ("GET", "POST", "OPTIONS"):
            headers = {"authorization": f"Bearer {token}"}
            assert refusal(appliance.http.request(method, path, headers=headers))[0] == 404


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
