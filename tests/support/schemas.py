"""Schemas that grammar compilers choke on."""


def chain(length, link):
    """Each definition refers to the next, so the schema is long and not deep."""
    links = {f"d{i}": link({"$ref": f"#/$defs/d{i + 1}"}) for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "null"}}}


ENDLESS = {
    "allOf": [
        {"anyOf": [{"properties": {f"p{i}": {"const": j}}} for j in range(2)]} for i in range(30)
    ]
}
HOSTILE = {
    "no value": {"type": "integer", "minimum": 3, "maximum": 2},
    "a look-ahead": {"type": "string", "pattern": "^(?=a)a$"},
    "a dead end": {"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]},
    "a loop": {"$ref": "#"},
    "a dangling reference": {"$ref": "#/$defs/none"},
    "a long chain": chain(5000, lambda link: {"type": "array", "items": link}),
    "a doubling chain": chain(60, lambda link: {"allOf": [link, {"anyOf": [link, link]}]}),
    "huge bounds": {"type": "array", "minItems": 10**9, "items": {"maxLength": 10**12}},
    "nested repeats": {"type": "string", "pattern": "^(((a{1,999}){1,999}){1,999}){999}$"},
    "many states": {"type": "string", "pattern": "^.*a.{200}b.*c.{200}$"},
    "a tiny step": {"type": "number", "multipleOf": 1e-300, "minimum": -1e308},
    "many alternatives": ENDLESS,
}
