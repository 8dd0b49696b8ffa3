"""The proxy and the Python clients, against a running appliance."""

import asyncio
import select
import socket
import threading
from socketserver import StreamRequestHandler, ThreadingTCPServer

import httpx2
import openai
import pytest

import keyturn
from tests.support.appliance import eventually, start_proxy

HELLO = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def through_proxy(appliance, token):
    return openai.OpenAI(base_url=start_proxy(appliance)[0], api_key=token, max_retries=0)


def test_async_client_streams_many_at_once(appliance, token):
    async def main():
        async with openai.AsyncOpenAI(
            base_url=f"{appliance.url}/v1",
            api_key=token,
            http_client=keyturn.async_http_client(appliance.url, policy=appliance.policy),
        ) as client:

            async def chat():
                stream = await client.chat.completions.create(
                    model="m", messages=HELLO, stream=True
                )
                return "".join([chunk.choices[0].delta.content async for chunk in stream])

            return await asyncio.gather(*(chat() for _ in range(30)))

    assert asyncio.run(main()) == ["xxx"] * 30


def test_prometheus_can_scrape_through_the_proxy(appliance, through_proxy):
    token = appliance.home.run("operator", "metrics-token").stdout.strip()
    url = str(through_proxy.base_url.join("/metrics"))
    scraped = httpx2.get(url, headers={"authorization": f"Bearer {token}"})
    assert scraped.headers["content-type"].startswith("text/plain; version=0.0.4")
    assert "keyturn_engine_up 1.0" in scraped.text and httpx2.get(url).status_code == 401


def test_proxy_passes_answers_streams_and_errors(through_proxy):
    create = through_proxy.chat.completions.create
    assert create(model="m", messages=HELLO).choices[0].message.content == "xxx"
    assert len(list(create(model="m", messages=HELLO, stream=True))) == 4
    with pytest.raises(openai.AuthenticationError):
        through_proxy.with_options(api_key="wrong").models.list()
    assert httpx2.post(through_proxy.base_url, content=bytes(9 << 20)).status_code == 413


@pytest.mark.parametrize("stream", [False, True])
def test_proxy_passes_a_disconnect_on(through_proxy, stream):
    create = through_proxy.completions.create
    with pytest.raises((openai.APITimeoutError, httpx2.ReadTimeout)):
        list(create(model="m", prompt="silent", stream=stream, timeout=0.5))
    eventually(lambda: create(model="m", prompt="hi").running == 0, 5)


def test_proxy_outlives_a_crash_and_verifies_again(make_appliance):
    appliance = make_appliance().start()
    token, (base_url, process) = appliance.onboard("acme"), start_proxy(appliance)
    client = openai.OpenAI(base_url=base_url, api_key=token, max_retries=0)
    stream = client.completions.create(model="m", prompt="endless", stream=True)
    appliance.kill("gateway")
    with pytest.raises(openai.APIError, match="cannot reach the appliance"):
        list(stream)
    assert client.models.list().data[0].id == "m"

    appliance.stop()
    with pytest.raises(openai.InternalServerError, match="cannot reach"):
        client.models.list()
    (appliance.model / "model.safetensors").write_bytes(b"other weights")
    appliance.start()
    with pytest.raises(openai.InternalServerError, match=r"Nothing was sent.*model"):
        client.models.list()
    process.terminate()
    assert process.wait(10) == 0
    place = "--url", appliance.url, "--policy", appliance.policy
    assert "model" in appliance.tenants.run("proxy", *place, "--port", 0, status=1).stderr


def test_clients_honour_https_proxy(appliance, token, monkeypatch):
    tunnels = []

    class Tunnel(StreamRequestHandler):
        def handle(self):
            tunnels.append(self.rfile.readline())
            while self.rfile.readline().strip():
                pass
            with socket.create_connection(("127.0.0.1", appliance.port)) as far:
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
                other = {far: self.connection, self.connection: far}
                while data := (end := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                    other[end].sendall(data)

    with ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for name in ("no_proxy", "NO_PROXY", "https_proxy"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{server.server_address[1]}")
        with keyturn.http_client(appliance.url, policy=appliance.policy) as http:
            assert http.get("/healthz").status_code == 200
        appliance.tenants.run("tenant", "status", "regular")
        server.shutdown()
    assert tunnels == [f"CONNECT 127.0.0.1:{appliance.port} HTTP/1.1\r\n".encode()] * 4


def test_proxy_does_not_buffer_a_stream(through_proxy):
    with through_proxy.completions.create(model="m", prompt="endless", stream=True) as stream:
        assert next(stream).choices[0].text
