"""The user's schema: checked, and cut into its fields."""

import copy
import functools
import operator
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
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
from fastdeploy_vl.documents.fields.strict_schema import strict

_MAX_DEPTH = 4  # The members of objects are fields of their own down to this depth.
_MAX_REFERENCES = 32  # A longer chain of references goes round in a circle.
_MAX_MESSAGE_LENGTH = 200
_COMBINERS = ("anyOf", "oneOf", "allOf")


def words_of(name: str) -> str:
    """Gives a name such as `dueDate` as people would say it."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return " ".join(re.findall(r"[^\W_]+", spaced)).lower()


@dataclass(frozen=True)
class Field:
    """A property of the schema's object, or of an object within it."""

    path: tuple[str, ...]
    rules: Mapping[str, Any]  # This is its own schema, past any reference and without the choice of null.
    nullable: bool
    required: bool
    members: tuple["Field", ...] = ()  # Only an object has these.

    @property
    def may_lack(self) -> bool:
        return self.nullable or not self.required

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def words(self) -> str:
        return words_of(self.name)

    @property
    def title(self) -> str:
        """Gives its title, unless that only repeats its own name, as pydantic's do."""
        title = str(self.rules.get("title", ""))
        return "" if words_of(title) == words_of(self.path[-1]) else title

    @property
    def description(self) -> str:
        return str(self.rules.get("description", ""))

    @property
    def format(self) -> str:
        return str(self.rules.get("format", ""))

    @property
    def types(self) -> list[str]:
        """Gives the types that it may have, apart from null."""
        given = self.rules.get("type")
        if given is None:
            given = [each.get("type") for each in self.rules.get("anyOf", ()) if isinstance(each, dict)]
        if isinstance(given, str):
            given = [given]
        return [each for each in given if each != "null"]

    @property
    def type(self) -> str:
        """Gives `string`, `number` or `integer` for a value that is copied from a page, and else nothing."""
        if "enum" in self.rules or "const" in self.rules:
            return ""
        if self.types == ["number", "string"]:
            return "number"  # This is how pydantic describes a Decimal.
        return self.types[0] if self.types in (["string"], ["number"], ["integer"]) else ""

    @property
    def is_list(self) -> bool:
        return self.types == ["array"]

    def leaves(self) -> list["Field"]:
        return [leaf for member in self.members for leaf in member.leaves()] or [self]


class Schema:
    """A JSON Schema of an object, which a model's reply can be held to."""

    def __init__(self, root: dict[str, Any]) -> None:
        validator = jsonschema.validators.validator_for(root, jsonschema.Draft202012Validator)
        try:
            validator.check_schema(root)
        except jsonschema.SchemaError as error:
            message = error.message[:_MAX_MESSAGE_LENGTH]
            raise InputError(f"the schema is invalid at {error.json_path}: {message}") from None
        self.root = root
        # With a registry of its own, it fetches no reference.
        self._validator = validator(
            root, registry=referencing.Registry(), format_checker=validator.FORMAT_CHECKER
        )
        self.columns = list(self._resolved(root).get("properties", ()))
        if not self.columns:
            raise InputError('the schema must describe an object, with its fields under "properties"')

        self._strict = strict(root)
        fault = LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(self._strict))
        if fault:
            raise InputError(f"the schema cannot be enforced: {fault.splitlines()[0][:_MAX_MESSAGE_LENGTH]}")
        self.members = tuple(self._fields(self._resolved(root), (), _MAX_DEPTH))
        self.fields = [leaf for member in self.members for leaf in member.leaves()]

    def fault(self, record: Any) -> str | None:
        error = jsonschema.exceptions.best_match(self._validator.iter_errors(_with_floats(record)))
        return None if error is None else f"{error.json_path}: {error.message[:_MAX_MESSAGE_LENGTH]}"

    def allows(self, rules: Mapping[str, Any], value: Any) -> bool:
        return bool(self._validator.evolve(schema=rules).is_valid(_with_floats(value)))

    def blank_for(self, field: Field) -> Any:
        """Gives an empty text or a zero, if the field may have that."""
        blanks = [0.0, 0] if field.type == "number" else ["", 0]
        return next((blank for blank in blanks if self.allows(field.rules, blank)), None)

    def item_of(self, field: Field) -> Field:
        """Gives a list's item, whose members have paths of their own."""
        given = field.rules.get("items")
        rules = self._resolved(given if isinstance(given, dict) else {})
        members = tuple(self._fields(rules, (), 0)) if rules.get("properties") else ()
        return Field(field.path[-1:], rules, nullable=False, required=True, members=members)

    def without_forbidden_nulls(self, rules: Mapping[str, Any], value: Any) -> Any:
        """Removes the nulls that a model writes for members that the schema would have left out."""
        value = copy.deepcopy(value)
        errors = list(self._validator.evolve(schema=rules).iter_errors(value))
        for error in errors:
            errors += error.context or ()
            path = list(error.absolute_path)
            if error.instance is None and path and isinstance(path[-1], str):
                functools.reduce(operator.getitem, path[:-1], value).pop(path[-1], None)
        return value

    def strict_with(self, members: Sequence[Field]) -> dict[str, Any]:
        """Gives the schema of a reply that has these of the object's own members."""
        if len(members) == len(self.members):
            return dict(self._strict)
        given = self._resolved(self.root)["properties"]
        properties = {member.name: given[member.name] for member in members}
        return self._strict_object(properties, [member.name for member in members if member.required])

    def strict_for(self, field: Field) -> dict[str, Any]:
        """Gives the schema of a reply that has one field alone, and not as null."""
        return self._strict_object({field.path[-1]: dict(field.rules)}, [field.path[-1]])

    def _strict_object(self, properties: dict[str, Any], required: list[str]) -> dict[str, Any]:
        shared = {name: self._strict[name] for name in ("$defs", "definitions") if name in self._strict}
        return {**strict({"type": "object", "properties": properties, "required": required}), **shared}

    def _fields(self, rules: Mapping[str, Any], path: tuple[str, ...], depth: int) -> Iterator[Field]:
        for name, given in rules["properties"].items():
            if given is False:
                continue
            given = {} if given is True else given
            own = self._resolved(given)
            members = self._fields(own, (*path, name), depth - 1) if own.get("properties") and depth else ()
            is_required = name in rules.get("required", ())
            yield Field((*path, name), own, self.allows(given, None), is_required, tuple(members))

    def _resolved(self, rules: Mapping[str, Any]) -> Mapping[str, Any]:
        """Follows references, and choices between one schema and null."""
        for _ in range(_MAX_REFERENCES):
            choices = [each for key in _COMBINERS for each in rules.get(key, ()) if each != {"type": "null"}]
            if "$ref" in rules:
                inner = self._looked_up(rules["$ref"])
            elif len(choices) == 1 and "properties" not in rules:
                inner = choices[0]
            else:
                return rules
            outer = {key: value for key, value in rules.items() if key not in ("$ref", *_COMBINERS)}
            rules = (inner if isinstance(inner, dict) else {}) | outer
        raise InputError("the schema's references go round in a circle")

    def _looked_up(self, reference: str) -> Any:
        resource = referencing.Resource.from_contents(self.root, referencing.jsonschema.DRAFT202012)
        try:
            return referencing.Registry().resolver_with_root(resource).lookup(reference).contents
        except referencing.exceptions.Unresolvable:
            raise InputError(f"the schema has no {brief(reference)}, and nothing is fetched") from None


def _with_floats(value: Any) -> Any:
    """The validator cannot divide a Decimal by a float, as `multipleOf` would."""
    if isinstance(value, dict):
        return {key: _with_floats(member) for key, member in value.items()}
    if isinstance(value, list):
        return list(map(_with_floats, value))
    return float(value) if isinstance(value, Decimal) else value


def read_schema(given: str | os.PathLike[str] | Mapping[str, Any]) -> Schema:
    """Takes a schema from a file, or as it is."""
    try:
        root = given if isinstance(given, Mapping) else read_json(user_path("schema", given))
        return Schema(json_schema({"type": "json_schema", "json_schema": {"schema": root}}) or {})
    except (CheckpointError, ValueError) as error:
        raise InputError(str(error).replace("response_format has", "this is")) from None
