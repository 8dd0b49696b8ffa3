"""`python -m tests.support.openapi` writes the end of docs/openapi.yaml anew, from the models."""

from pathlib import Path

import yaml
from pydantic.json_schema import GenerateJsonSchema, NoDefault, models_json_schema

from keyturn.catalogue import Catalogue
from keyturn.gateway.schemas import Chat, Completion
from keyturn.protocol import accounts, adapters, backup, order, usage, visit
from keyturn_attestation.evidence import Challenge, Evidence

FILE = Path(__file__).parents[2] / "docs" / "openapi.yaml"
MARK = "    # The rest is written from the code by `python -m tests.support.openapi`.\n"
MODELS = [
    *(Chat, Completion, Catalogue, Challenge, Evidence, visit.Visit, visit.Receipt),
    *(adapters.Listing, adapters.Terms, adapters.Manifest, adapters.Stored),
    *(usage.UsageQuery, usage.UsagePage, backup.RestoreArguments, backup.Restored),
    *(order.SignedOrder, order.Order, order.SharingArguments, order.Pooling),
    *(accounts.TenantsArguments, accounts.Tenants, accounts.Names, accounts.Removed),
    *(accounts.ReinviteArguments, accounts.Reinvited, accounts.Assignment),
    *(accounts.PlansArguments, accounts.Plans),
]


class Plain(GenerateJsonSchema):
    def field_title_should_be_set(self, schema):
        return False

    def get_default_value(self, schema):
        default = super().get_default_value(schema)
        return NoDefault if default is None else default

    def tuple_schema(self, schema):
        """Each holds one type, and schemathesis cannot read `prefixItems` in an answer."""
        found = super().tuple_schema(schema)
        if "prefixItems" in found:
            found["items"] = found.pop("prefixItems")[0]
        return found

    def bytes_schema(self, schema):
        """pydantic would give the length of the bytes as that of their text."""
        size = schema.get("max_length")
        is_fixed = size and size == schema.get("min_length")
        pattern = {"pattern": f"^[A-Za-z0-9_-]{{{-(-size * 4 // 3)}}}=*$"} if is_fixed else {}
        return {"type": "string", "contentEncoding": "base64url"} | pattern


def current():
    _, found = models_json_schema(
        [(model, "validation") for model in MODELS],
        ref_template="#/components/schemas/{model}",
        schema_generator=Plain,
    )
    for schema in found["$defs"].values():
        schema.pop("title", None)
    dumper = type("Dumper", (yaml.SafeDumper,), {"ignore_aliases": lambda *_: True})
    text = yaml.dump(found["$defs"], Dumper=dumper, default_flow_style=None, width=96)
    written = FILE.read_text().partition(MARK)[0]
    return written + MARK + "".join(f"    {line}" for line in text.splitlines(keepends=True))


if __name__ == "__main__":
    FILE.write_text(current())
