"""The orders that manage tenants and plans."""

from collections.abc import Mapping

from pydantic import JsonValue

from keyturn.gateway.desk import Desk
from keyturn.gateway.state import State
from keyturn.protocol.accounts import (
    Assignment,
    Listed,
    Names,
    PlanBook,
    Plans,
    PlansArguments,
    ReinviteArguments,
    Reinvited,
    Removed,
    Tenants,
    TenantsArguments,
)

PAGE = 500

Arguments = Mapping[str, JsonValue]


def tenants(desk: Desk, arguments: Arguments) -> Tenants:
    after = TenantsArguments.model_validate(arguments).after
    return Tenants(tenants=listed(desk.state, "name > ?", after))


def suspend(desk: Desk, arguments: Arguments) -> Names:
    asked = Names.model_validate(arguments)
    desk.state.suspend(asked.names, True)
    return asked


def resume(desk: Desk, arguments: Arguments) -> Names:
    asked = Names.model_validate(arguments)
    desk.state.suspend(asked.names, False)
    return asked


def remove(desk: Desk, arguments: Arguments) -> Removed:
    names = Names.model_validate(arguments).names
    desk.state.remove(names)
    return Removed(names=names, cleared=desk.departures.finish())


def reinvite(desk: Desk, arguments: Arguments) -> Reinvited:
    asked = ReinviteArguments.model_validate(arguments)
    (tenant,) = listed(desk.state, "id = ?", desk.state.reinvite(asked.name, asked.invite))
    return Reinvited(tenant=tenant, cleared=desk.departures.finish())


def plan(desk: Desk, arguments: Arguments) -> Assignment:
    asked = Assignment.model_validate(arguments)
    desk.state.assign(asked.name, asked.plan)
    return asked


def plans(desk: Desk, arguments: Arguments) -> Plans:
    if (book := PlansArguments.model_validate(arguments).plans) is not None:
        desk.state.define(PlanBook.model_validate_json(book).root)
    return Plans(plans=desk.state.plans)


def listed(state: State, condition: str, value: str) -> list[Listed]:
    rows = state.db.execute(
        "SELECT name, suspended, plan, id, tenant FROM accounts "
        f"WHERE NOT removed AND {condition} ORDER BY name LIMIT {PAGE}",
        (value,),
    )
    return [
        Listed(
            name=name,
            status="suspended" if suspended else "active" if tenant else "reinvited",
            plan=plan,
            plan_defined=plan.lower() in state.plans,
            account=account,
            id=tenant,
        )
        for name, suspended, plan, account, tenant in rows
    ]
