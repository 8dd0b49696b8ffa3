"""For schemathesis: so that its requests reach the model, and are soon done."""

import schemathesis


@schemathesis.hook
def before_load_schema(context, document):
    for name in ("Chat", "Completion"):
        document["components"]["schemas"][name]["properties"]["model"] = {"const": "tiny"}


@schemathesis.hook
def before_call(context, case, kwargs):
    """A value that is to be refused stays as it is."""
    if "completions" in case.path and isinstance(body := case.body, dict):
        if body.get("max_tokens") is None:
            body["max_tokens"] = 2
        for name, limit in {
            "max_tokens": 1 << 24,
            "max_completion_tokens": 1 << 24,
            "n": 128,
        }.items():
            if type(body.get(name)) is int and 2 < body[name] <= limit:
                body[name] = 2
