"""What the engine answers about adapters on its Unix socket."""

from fastapi import FastAPI, Request, Response
from starlette.requests import ClientDisconnect

from keyturn.engine.adapters.library import Library
from keyturn.errors import ApiError, engine_unavailable
from keyturn.protocol.adapters import Listing, Stored, Terms
from keyturn.protocol.visit import PLAN_HEADER, RECORD_HEADER, TENANT_HEADER
from keyturn_policies.plans import Plan


def attach(app: FastAPI) -> None:
    """`app.state` needs `adapters` and `is_healthy`."""

    def library() -> Library:
        if not app.state.is_healthy():
            raise engine_unavailable()
        found: Library = app.state.adapters.library
        return found

    def admitted(request: Request) -> str:
        library().keyring.admit(request.headers[TENANT_HEADER], request.headers[RECORD_HEADER])
        return request.headers[TENANT_HEADER]

    def most(request: Request) -> int:
        return Plan.model_validate_json(request.headers[PLAN_HEADER]).adapters

    async def terms(request: Request) -> Response:
        admitted(request)
        if not (base := library().base).limits.slots:
            raise ApiError(404, "adapters_off", "This appliance's settings allow no adapters.")
        offered = Terms(
            model=base.names[0],
            modules=dict(base.modules),
            max_rank=base.limits.max_rank,
            max_bytes=base.limits.max_mib << 20,
            max_adapters=most(request),
        )
        return Response(offered.model_dump_json())

    async def listing(request: Request) -> Response:
        listed = await library().listed(admitted(request), most(request))
        return Response(Listing(adapters=listed).model_dump_json())

    async def upload(request: Request) -> Response:
        tenant, size = request.headers[TENANT_HEADER], int(request.headers["content-length"])
        try:
            stored = await app.state.adapters.uploads.receive(
                tenant, request.stream(), size, most(request)
            )
        except ClientDisconnect:
            return Response()  # for nobody
        return Response(Stored(version=stored).model_dump_json())

    app.add_route("/adapters/terms", terms)
    app.add_route("/adapters", listing)
    app.add_route("/adapters", upload, ["POST"])
