"""Each patch gets the name of the process it is in, and a scratch folder outside the home."""

import logging
import os
import sys
import time
from pathlib import Path


def stub_engine(process, scratch):
    if process == "engine":
        import stub_engine

        from keyturn.engine import launch

        launch.serve = stub_engine.serve


def careless_libraries(process, scratch):
    """Libraries that print and log prompts, and a worker that raises one mid-request on cue."""
    if process != "engine":
        return
    from keyturn.engine import routes
    from keyturn.engine.request_keys import RequestKeys

    prompts, read_json, assign, key_rows = (
        [],
        routes.read_question,
        RequestKeys.assign,
        RequestKeys.key_rows,
    )

    def spill(text):
        print(text, flush=True)
        print(text, file=sys.stderr, flush=True)
        logging.getLogger("vllm.careless").error(f"failed on {text}")

    async def spilling_json(request):
        spill(body := await read_json(request))
        return body

    def spilling_assign(table, *args):
        prompts.append(bytes(list(sys._getframe(1).f_locals["request"].prompt_token_ids)))
        spill(prompts[-1])
        assign(table, *args)

    def failing_step(*args):
        if (scratch / "raise").exists():
            (scratch / "raise").unlink()
            raise RuntimeError(f"cannot attend to {prompts}")
        return key_rows(*args)

    routes.read_question, RequestKeys.assign = spilling_json, spilling_assign
    RequestKeys.key_rows = failing_step


def slow_steps(process, scratch):
    """So that a long answer takes minutes on a GPU too."""
    if process == "engine":
        from keyturn.engine.request_keys import RequestKeys

        key_rows = RequestKeys.key_rows
        RequestKeys.key_rows = lambda *args: time.sleep(0.03) or key_rows(*args)


def spawned_core(process, scratch):
    """As on a GPU."""
    if process == "engine":
        from keyturn.engine import launch

        prepare = launch.prepare_environment

        def with_spawning(*args):
            prepare(*args)
            os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"

        launch.prepare_environment = with_spawning


def slow_worker(process, scratch):
    if process == "gateway":
        from gunicorn.workers.ggevent import GeventWorker

        patch = GeventWorker.patch
        GeventWorker.patch = lambda self: (scratch / "cue").touch() or time.sleep(3) or patch(self)


def open_logs(process, scratch):
    from keyturn import logs

    logs.withhold_content = lambda process: None


def failing_gateway(process, scratch):
    def change():
        from keyturn.gateway.schemas import Generation

        def fail(request):
            raise RuntimeError(request.prompt)

        Generation.for_engine = fail

    _in_gateway_worker(process, change)


def no_user_partitions(process, scratch):
    if process == "engine":
        from keyturn.engine.ticket import Ticket

        fields = Ticket.fields
        Ticket.fields = lambda ticket, user, *salts: fields(ticket, "", *salts)


def lasting_cache_salt(process, scratch):
    if process == "engine":
        from keyturn.engine.ticket import Ticket

        fields = Ticket.fields

        def without_handle(ticket, *partition):
            return fields(Ticket(""), *partition) | {"vllm_xargs": ticket.arguments()}

        Ticket.fields = without_handle


def requests_outlive_keys(process, scratch):
    if process == "engine":
        from keyturn.engine.working_key import WorkingKey

        WorkingKey.withdraw = lambda key: key.core.drop_key(key.handle)


def repeated_nonces(process, scratch):
    """Nonces differ within a prompt, but each prompt gets the same ones."""
    from keyturn_kernels.attention import Attention

    write = Attention.write

    def from_zero(attention, *args):
        attention.cache.keys.counter.zero_()
        write(attention, *args)

    Attention.write = from_zero


def _in_gateway_worker(process, change):
    """The gateway's modules must be imported after gevent's patching, so this waits for it."""
    if process == "gateway":
        from keyturn.gateway.server import Gateway

        load = Gateway.load
        Gateway.load = lambda gateway: (change(), load(gateway))[1]


def no_token_checks(process, scratch):
    def change():
        import jwt

        from keyturn.gateway.access import Access
        from keyturn.protocol.tokens import Token

        def unchecked(access, authorization):
            claims = jwt.decode(authorization.split()[1], options={"verify_signature": False})
            return Token(**claims | {"exp": 1 << 60})

        Access.authenticate = unchecked
        Access.recheck = lambda access, token: None

    _in_gateway_worker(process, change)


def no_disconnect_watch(process, scratch):
    def change():
        from keyturn.gateway import relay

        relay._hang_up_with = lambda *args: None

    _in_gateway_worker(process, change)


def unfiltered_errors(process, scratch):
    def change():
        from keyturn import runtime
        from keyturn.errors import ApiError
        from keyturn.gateway import relay

        def verbatim(error, status):
            return ApiError(status, str(error["code"]), error["message"])

        runtime.passed_on = relay.passed_on = verbatim

    _in_gateway_worker(process, change)


def no_record_on_disk(process, scratch):
    def change():
        from keyturn.gateway.reception import Reception

        Reception._keep_record = lambda *args: None

    _in_gateway_worker(process, change)


def lasting_release_key(process, scratch):
    if process == "engine":
        from cryptography.hazmat.primitives.asymmetric import mlkem, x25519

        lattice = mlkem.MLKEM768PrivateKey.from_seed_bytes(bytes(64))
        curve = x25519.X25519PrivateKey.from_private_bytes(bytes(32))
        mlkem.MLKEM768PrivateKey.generate = lambda: lattice
        x25519.X25519PrivateKey.generate = lambda: curve


def signal_in_a_finaliser(process, scratch):
    """Once the file `cue` exists, SIGTERM reaches the supervisor where exceptions are ignored."""
    if process is None:
        import signal

        from keyturn.supervisor import Process

        class Finalised:
            def __del__(self):
                (scratch / "cue").unlink()
                signal.raise_signal(signal.SIGTERM)

        alive = Process.alive.fget
        Process.alive = property(
            lambda part: (alive(part), (scratch / "cue").exists() and bool(Finalised()))[0]
        )


def slow_reports(process, scratch):
    """A round of reports takes a second longer."""
    if process == "attester":
        import time

        from keyturn_attestation.simulate.simulator import Simulator

        quick = Simulator.gpu_evidence
        Simulator.gpu_evidence = lambda *args: (time.sleep(1), quick(*args))[1]


def stand_in_devices(process, scratch):
    """The board that the test saved in `scratch`, with its roots in place of the vendors'."""
    if process in (None, "attester"):
        sys.path.append(str(Path(__file__).parents[3]))
        from tests.support.devices import Board

        Board.load(scratch).install(setattr)
