"""What keyturn adds to a request, and how long its commands take, over a stub engine.

Run as `make bench-spine`. The last line is JSON.
"""

import http.client
import json
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count
from pathlib import Path

from benchmarks.timing import medians_ms, report
from keyturn.client.http import pinned_context
from keyturn.client.keyfile import KeyFile
from keyturn.client.tenant import Tenant
from keyturn.client.verification import attest, read_once
from keyturn.files import read_json
from keyturn.protocol.frames import GRANT, HEAD, SIZE_FIELDS
from keyturn.protocol.record import record_digest
from keyturn.protocol.visit import PLAN_HEADER, RECORD_HEADER, TENANT_HEADER, USER_HEADER
from keyturn.runtime import Runtime, UnixConnection
from tests.support.appliance import Appliance, answers, eventually, free_port
from tests.support.models import placeholder_model

ROUTE = "/v1/chat/completions"
STREAMS, CHUNKS = 20, 2000


def commands(appliance):
    run, names = appliance.tenants.run, count()
    invites = [appliance.invite(f"t{i}") for i in range(10)]
    return medians_ms(
        {
            "help": lambda: run("--help"),
            "token": lambda: run("tenant", "token", "acme"),
            "verify": lambda: run("verify", appliance.url, "--policy", appliance.policy),
            "onboard": lambda: appliance.run_onboard(f"t{next(names)}", invites.pop()),
            "release": lambda: run("tenant", "release", "acme"),
        },
        rounds=9,
    )


def requests(appliance, token):
    key_file = read_json(appliance.tenants.path / "tenants" / "acme.key", KeyFile)
    certificate = attest(appliance.url, read_once(appliance.policy)).statement.tls_certificate
    engine, port = Runtime(next(appliance.temporary.iterdir())).engine, free_port()
    place = "--url", appliance.url, "--policy", appliance.policy
    appliance.tenants.spawn("proxy", *place, "--port", port, log=appliance.folder / "proxy.log")
    eventually(lambda: answers(f"http://127.0.0.1:{port}"))
    headers = {
        "authorization": f"Bearer {token}",
        TENANT_HEADER: key_file.tenant_id,
        USER_HEADER: "",
        PLAN_HEADER: "{}",
        RECORD_HEADER: record_digest(key_file.record),
    }
    ways = {
        "engine": lambda: UnixConnection(engine, None),
        "gateway": lambda: http.client.HTTPSConnection(
            "127.0.0.1", appliance.port, context=pinned_context(certificate)
        ),
        "proxy": lambda: http.client.HTTPConnection("127.0.0.1", port),
    }

    def post(connection, body):
        grant = GRANT.pack(CHUNKS) if isinstance(connection, UnixConnection) else b""
        connection.request(
            "POST", ROUTE, body, headers | {"content-length": len(body) + len(grant)}
        )
        response = connection.getresponse()
        assert response.status == 200
        if grant:  # in the gateway's place
            response.read(HEAD.size + SIZE_FIELDS.size)
            connection.send(grant)
        return response.read()

    def latencies(size, rounds):
        messages = [{"role": "system", "content": "tide." * (size // 5)}]
        ask = {"model": "m", "messages": [*messages, {"role": "user", "content": "quiet"}]}
        body, client = json.dumps(ask).encode(), appliance.openai(token)
        actions = {name: lambda c=way(): post(c, body) for name, way in ways.items()}  # noqa: B008
        actions["openai"] = lambda: client.chat.completions.create(**ask)
        return medians_ms(actions, rounds)

    def chunks_a_second(way):
        hello = [{"role": "user", "content": "hi"}]
        body = json.dumps({"model": "m", "messages": hello, "stream": True, "max_tokens": CHUNKS})
        start = time.perf_counter()
        with ThreadPoolExecutor(STREAMS) as pool:
            replies = list(pool.map(lambda _: post(way(), body.encode()), range(STREAMS)))
        assert all(reply.endswith(b"[DONE]\n\n") for reply in replies)
        return round(STREAMS * CHUNKS / (time.perf_counter() - start))

    return {
        "request_1kb_ms": latencies(1000, 500),
        "request_1mb_ms": latencies(1_000_000, 40),
        "chunks_a_second": {name: chunks_a_second(way) for name, way in ways.items()},
    }


def main():
    os.environ.update(KEYTURN_ALLOW_SIMULATED="1", no_proxy="127.0.0.1")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with closing(Appliance(folder, placeholder_model(folder / "m"), ["stub_engine"])) as made:
            token = made.start().onboard("acme")
            (folder / "plans.toml").write_text(f"[default]\ntokens_per_minute = {1 << 40}")
            made.operator("plans", folder / "plans.toml")
            os.environ["KEYTURN_HOME"] = str(made.tenants.path)
            policy = read_once(made.policy)
            warm = {"verify": lambda: attest(made.url, policy), "release": Tenant("acme").release}
            results = {
                "command_ms": commands(made),
                "warm_process_ms": medians_ms(warm, 50),
                **requests(made, token),
            }
    report(results)


if __name__ == "__main__":
    main()
