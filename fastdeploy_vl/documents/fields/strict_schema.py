"""Turns a schema into the form that a model's reply is held to."""

from typing import Any


def strict(rules: Any) -> Any:
    """Gives each object all its properties and no others. One that may be left out may be null instead."""
    if isinstance(rules, list):
        return list(map(strict, rules))
    if not isinstance(rules, dict):
        return rules

    stricter = dict(rules)
    for key in rules.keys() & {"items", "prefixItems", "anyOf", "oneOf"}:
        stricter[key] = strict(rules[key])
    for key in rules.keys() & {"$defs", "definitions", "properties"}:
        stricter[key] = {name: strict(own) for name, own in rules[key].items()}
    if not rules.get("properties") or "allOf" in rules:
        return stricter

    properties = {}
    for name, own in stricter["properties"].items():
        if own is not False:
            is_required = name in rules.get("required", ())
            properties[name] = own if is_required else {"anyOf": [own, {"type": "null"}]}
    stricter.setdefault("type", "object")
    return stricter | {"properties": properties, "required": list(properties), "additionalProperties": False}
