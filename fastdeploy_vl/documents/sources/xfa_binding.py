"""Finds the values that an XFA form shows, by binding its template's fields to its data.

The data also holds what the form hides, so a value counts only if a visible field is bound to it.

XFA (XML Forms Architecture) keeps a PDF form as XML packets. The template has the fields, grouped in
subforms. The data has their values, and the form packet has the saved state. A field's or subform's
`presence` attribute says whether it is visible.
"""

import re
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import TypeAlias
from xml.etree.ElementTree import Element as Node

_Path: TypeAlias = tuple[str, ...]  # These are the names of a field and of the subforms around it.

_DATA_TAG = "{http://www.xfa.org/schema/xfa-data/1.0/}data"
_TEMPLATE_NAMESPACE = "{http://www.xfa.org/schema/xfa-template/"
_STATE_NAMESPACE = "{http://www.xfa.org/schema/xfa-form/"
_RICH_TEXT_NAMESPACE = "{http://www.w3.org/1999/xhtml}"

_FIELDS = ("field", "exclGroup")
_GROUPS = ("subform", "subformSet", "area", "pageSet", "pageArea")
_STEP = re.compile(r"([^\[\]]+)(?:\[(\*|\d{1,9})\])?")  # A step of a reference is a name, and maybe an index.
# Binding stops after visiting this many nodes, since repeated subforms could multiply without end.
_MAX_VISITS = 1_000_000


def shown_values(root: Node) -> list[tuple[str, str]]:
    """Gives the name and the text of each value that is shown, in the order of the data."""
    data = next(root.iter(_DATA_TAG), None)
    template = _packet(root, _TEMPLATE_NAMESPACE)
    if data is None or len(data) == 0 or template is None:
        return []

    binder = _Binder(data, _saved_presences(_packet(root, _STATE_NAMESPACE)))
    # The outermost subform is bound to the data's record, whatever their names.
    for form in _children(template, "subform"):
        path = (form.get("name", ""),)
        binder.bind_children(form, [data[0]], path, binder.is_visible(form, path))

    shown = binder.shown - binder.secret
    values = [(_name_of(node), _text_of(node)) for node in data.iter() if node in shown]
    return [(name, text) for name, text in values if text]


class _Binder:
    """Walks a template, and gives each field the data that XFA's rules give it."""

    def __init__(self, data: Node, saved_presences: dict[_Path, str]) -> None:
        self.shown: set[Node] = set()
        self.secret: set[Node] = set()  # These are bound to a password field.
        self._data = data
        self._saved_presences = saved_presences
        self._visits_left = _MAX_VISITS
        self._by_name: dict[Node, dict[str, list[Node]]] = {}
        self._unbound: dict[tuple[Node, str], deque[Node]] = {}
        self._first_by_name = {_name_of(node): node for node in reversed(list(data.iter()))}

    def is_visible(self, part: Node, path: _Path) -> bool:
        presence = part.get("presence", "visible")
        if part.get("name"):
            presence = self._saved_presences.get(path, presence)
        return presence == "visible"

    def bind_children(self, group: Node, scopes: list[Node], path: _Path, visible: bool) -> None:
        """Binds the fields within a group of the template, at any depth.

        `scopes` are the data groups that the subforms around it are bound to, the innermost last.
        """
        for part in _children(group, *_FIELDS, *_GROUPS):
            self._visits_left -= 1
            if self._visits_left < 0:
                return
            own_path = _path_of(part, path)
            part_visible = visible and self.is_visible(part, own_path)
            if _name_of(part) in _FIELDS:
                self._bind_field(part, scopes, part_visible)
                continue
            instances = self._data_for(part, scopes) if _name_of(part) == "subform" else []
            for instance in instances:
                self.bind_children(part, [*scopes, instance], own_path, part_visible)
            if not instances:
                self.bind_children(part, scopes, own_path, part_visible)

    def _bind_field(self, field: Node, scopes: list[Node], visible: bool) -> None:
        nodes = self._data_for(field, scopes)
        if any(_name_of(node) == "passwordEdit" for node in field.iter()):
            self.secret.update(nodes)
        elif visible:
            self.shown.update(nodes)

    def _data_for(self, part: Node, scopes: list[Node]) -> list[Node]:
        """Gives the data nodes of a field or subform, by the `match` rule of its <bind> element.

        "dataRef" follows a reference, and "none" binds nothing. "once" takes the next unbound node of the
        same name, or all of them if the part repeats. "global" falls back on that name anywhere in the data.
        """
        bind = next(_children(part, "bind"), Node("bind"))
        match = bind.get("match", "once")
        name = part.get("name", "")
        if match == "dataRef":
            return self._resolve(bind.get("ref", ""), scopes[-1])
        if match == "none" or not name:
            return []

        repeats = any(occur.get("max", occur.get("min", "1")) != "1" for occur in _children(part, "occur"))
        for scope in reversed(scopes):
            if (scope, name) not in self._unbound:
                self._unbound[scope, name] = deque(self._named(scope, name))
            unbound = self._unbound[scope, name]
            if unbound:
                return [unbound.popleft() for _ in range(len(unbound) if repeats else 1)]
        return [self._first_by_name[name]] if match == "global" and name in self._first_by_name else []

    def _resolve(self, reference: str, scope: Node) -> list[Node]:
        """Follows a reference such as `$.order.line[*]`. One that is not understood leads nowhere."""
        starts = {"$": scope, "$record": self._data[0], "$data": self._data}
        steps = reference.split(".")
        nodes = [starts[steps.pop(0)] if steps[0] in starts else scope]
        for step in steps:
            parsed = _STEP.fullmatch(step)
            if not parsed:
                return []
            name, index = parsed.groups("0")
            wanted = slice(None) if index == "*" else slice(int(index), int(index) + 1)
            nodes = [child for node in nodes for child in self._named(node, name)[wanted]]
            self._visits_left -= len(nodes)
        return nodes

    def _named(self, scope: Node, name: str) -> list[Node]:
        if scope not in self._by_name:
            self._by_name[scope] = defaultdict(list)
            for child in scope:
                self._by_name[scope][_name_of(child)].append(child)
        return self._by_name[scope][name]


def _saved_presences(state: Node | None) -> dict[_Path, str]:
    """Gives what the form's scripts had shown or hidden when it was saved. Of repeated parts, hidden wins."""
    presences: dict[_Path, str] = {}
    waiting: list[tuple[Node, _Path]] = [] if state is None else [(state, ())]
    while waiting:
        group, path = waiting.pop()
        for part in _children(group, *_FIELDS, *_GROUPS):
            own_path = _path_of(part, path)
            if (
                part.get("name")
                and "presence" in part.attrib
                and presences.get(own_path, "visible") == "visible"
            ):
                presences[own_path] = part.attrib["presence"]
            waiting.append((part, own_path))
    return presences


def _path_of(part: Node, outer_path: _Path) -> _Path:
    name = part.get("name")
    return (*outer_path, name) if name else outer_path


def _packet(root: Node, namespace: str) -> Node | None:
    return next((node for node in root.iter() if node.tag.startswith(namespace)), None)


def _children(node: Node, *names: str) -> Iterator[Node]:
    return (child for child in node if _name_of(child) in names)


def _name_of(node: Node) -> str:
    return node.tag.rpartition("}")[2]  # ElementTree writes a tag as {namespace}name.


def _text_of(value: Node) -> str:
    """Gives a value's text, which may be rich text or the chosen items of a list."""
    texts = [value.text or ""]
    for child in value:
        if child.tag.startswith(_RICH_TEXT_NAMESPACE) or _name_of(child) == "value":
            texts += child.itertext()
    return " ".join(text.strip() for text in texts if text.strip())
