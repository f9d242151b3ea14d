"""The user's schema: checked, cut into its fields, and in the form that a model is held to."""

import copy
import functools
import operator
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jsonschema
import referencing
import referencing.exceptions
import referencing.jsonschema
from llguidance import LLMatcher

from fastdeploy_vl.checkpoint.files import read_json
from fastdeploy_vl.core.errors import CheckpointError, InputError
from fastdeploy_vl.core.schemas import json_schema
from fastdeploy_vl.core.validation import brief, user_path

_DEEPEST = 4  # objects within objects whose members are fields of their own


@dataclass(frozen=True)
class Field:
    path: tuple[str, ...]
    rules: Mapping[str, Any]  # its own schema, past any reference and without the choice of null
    nullable: bool
    required: bool
    members: tuple["Field", ...] = ()  # of an object

    @property
    def may_lack(self) -> bool:
        return self.nullable or not self.required

    def leaves(self) -> list["Field"]:
        return [leaf for member in self.members for leaf in member.leaves()] or [self]

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def words(self) -> str:
        """Its name as people would say it."""
        return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", self.name))).lower()

    @property
    def kind(self) -> str:
        """`string`, `number` or `integer` for a value that is copied from a page. Else empty."""
        kinds = (
            [self.rules["type"]] if isinstance(self.rules.get("type"), str) else self.rules.get("type", [])
        )
        kinds = kinds or [each.get("type") for each in self.rules.get("anyOf", ()) if isinstance(each, dict)]
        own = [kind for kind in kinds if kind != "null"]
        own = ["number"] if own == ["number", "string"] else own  # pydantic's Decimal
        copied = own in (["string"], ["number"], ["integer"]) and not {"enum", "const"} & self.rules.keys()
        return str(own[0]) if copied else ""


class Schema:
    def __init__(self, root: dict[str, Any]) -> None:
        kind = jsonschema.validators.validator_for(root, jsonschema.Draft202012Validator)
        try:
            kind.check_schema(root)
        except jsonschema.SchemaError as error:
            raise InputError(f"the schema is invalid at {error.json_path}: {error.message[:200]}") from None
        # With a registry of its own, it fetches no reference.
        self.root, self._validator = (
            root,
            kind(root, registry=referencing.Registry(), format_checker=kind.FORMAT_CHECKER),
        )
        self.columns = list(self._resolved(root).get("properties", ()))
        if not self.columns:
            raise InputError('the schema must describe an object, with its fields under "properties"')
        self.strict = _strict(root)
        if fault := LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(self.strict)):
            raise InputError(f"the schema cannot be enforced: {fault.splitlines()[0][:200]}")
        self.members = tuple(self._fields(self._resolved(root), ()))
        self.fields = [leaf for member in self.members for leaf in member.leaves()]

    def fault(self, record: Any) -> str | None:
        error = jsonschema.exceptions.best_match(self._validator.iter_errors(record))
        return None if error is None else f"{error.json_path}: {error.message[:200]}"

    def allows(self, rules: Mapping[str, Any], value: Any) -> bool:
        return bool(self._validator.evolve(schema=rules).is_valid(value))

    def without_forbidden_nulls(self, rules: Mapping[str, Any], value: Any) -> Any:
        """The model writes null for a member that the schema would have left out."""
        value = copy.deepcopy(value)
        errors = list(self._validator.evolve(schema=rules).iter_errors(value))
        for error in errors:
            errors += error.context or ()
            if error.instance is None and (path := list(error.absolute_path)) and isinstance(path[-1], str):
                functools.reduce(operator.getitem, path[:-1], value).pop(path[-1], None)
        return value

    def strict_for(self, field: Field) -> dict[str, Any]:
        """For an object with that field alone."""
        shared = {name: self.strict[name] for name in ("$defs", "definitions") if name in self.strict}
        own = {"properties": {field.path[-1]: dict(field.rules)}, "required": [field.path[-1]]}
        return {**_strict({"type": "object", **own}), **shared}

    def _fields(self, rules: Mapping[str, Any], path: tuple[str, ...]) -> Iterator[Field]:
        for name, given in rules["properties"].items():
            given = {} if given is True else given
            if given is False:
                continue
            own, nullable = self._resolved(given), self.allows(given, None)
            members = (
                self._fields(own, (*path, name)) if own.get("properties") and len(path) < _DEEPEST else ()
            )
            yield Field((*path, name), own, nullable, name in rules.get("required", ()), tuple(members))

    def _resolved(self, rules: Mapping[str, Any]) -> Mapping[str, Any]:
        for _ in range(32):
            choices = [
                each
                for key in ("anyOf", "oneOf", "allOf")
                for each in rules.get(key, ())
                if each != {"type": "null"}
            ]
            if "$ref" in rules:
                try:
                    inner = (
                        referencing.Registry()
                        .resolver_with_root(_resource(self.root))
                        .lookup(rules["$ref"])
                        .contents
                    )
                except referencing.exceptions.Unresolvable:
                    raise InputError(
                        f"the schema has no {brief(rules['$ref'])}, and nothing is fetched"
                    ) from None
            elif len(choices) == 1 and "properties" not in rules:
                inner = choices[0]
            else:
                return rules
            outer = {
                key: value for key, value in rules.items() if key not in ("$ref", "anyOf", "oneOf", "allOf")
            }
            rules = (inner if isinstance(inner, dict) else {}) | outer
        raise InputError("the schema's references go round in a circle")


def _resource(root: dict[str, Any]) -> referencing.Resource[Any]:
    return referencing.Resource.from_contents(root, referencing.jsonschema.DRAFT202012)


def _strict(rules: Any) -> Any:
    """Objects get all their properties and no others. One that may be left out may be null instead."""
    if not isinstance(rules, dict):
        return list(map(_strict, rules)) if isinstance(rules, list) else rules
    strict = dict(rules)
    for key in rules.keys() & {"items", "prefixItems", "anyOf", "oneOf"}:
        strict[key] = _strict(rules[key])
    for key in rules.keys() & {"$defs", "definitions", "properties"}:
        strict[key] = {name: _strict(own) for name, own in rules[key].items()}
    if rules.get("properties") and "allOf" not in rules:
        properties = {name: own for name, own in strict["properties"].items() if own is not False}
        optional = {
            name: {"anyOf": [own, {"type": "null"}]}
            for name, own in properties.items()
            if name not in rules.get("required", ())
        }
        strict |= {
            "properties": properties | optional,
            "required": list(properties),
            "additionalProperties": False,
        }
        strict.setdefault("type", "object")
    return strict


def read_schema(given: str | os.PathLike[str] | Mapping[str, Any]) -> Schema:
    """From a file, or as it is."""
    try:
        root = given if isinstance(given, Mapping) else read_json(user_path("schema", given))
        return Schema(json_schema({"type": "json_schema", "json_schema": {"schema": root}}) or {})
    except (CheckpointError, ValueError) as error:
        raise InputError(str(error).replace("response_format has", "--schema has")) from None
