"""Finds the names that a Python file defines, without importing it."""

import ast
from collections.abc import Iterator
from pathlib import Path

_Function = ast.FunctionDef | ast.AsyncFunctionDef


def names_in(path: Path) -> set[str]:
    """Gives `name` and `Class.member`. A method also appears with its parameters, as `Class.method(a, b)`.

    The text keys of a dictionary count as its members.
    """
    module = ast.parse(path.read_bytes())
    # An import inside a function counts too, since that is often all that a file shows of a compiled op.
    names = {node.name for node in ast.walk(module) if isinstance(node, ast.alias)}
    for node in _in_own_scope(module):
        names.update(_bound_by(node))
        if isinstance(node, ast.ClassDef):
            names.update(f"{node.name}.{member}" for member in _members(node))
        elif isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(node.value, ast.Dict):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            keys = [key.value for key in node.value.keys if isinstance(key, ast.Constant)]
            names.update(f"{ast.unparse(target)}.{key!s}" for key in keys)
    return names


def _members(definition: ast.ClassDef) -> Iterator[str]:
    for node in _in_own_scope(definition):
        yield from _bound_by(node)
        if isinstance(node, _Function):
            parameters = [parameter.arg for parameter in node.args.args[1:]]
            yield f"{node.name}({', '.join(parameters)})"
    for node in ast.walk(definition):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and _is_self(node.value):
            yield node.attr


def _in_own_scope(parent: ast.AST) -> Iterator[ast.AST]:
    """Gives the nodes below `parent`, but none inside its functions and classes."""
    for node in ast.iter_child_nodes(parent):
        yield node
        if not isinstance(node, _Function | ast.ClassDef):
            yield from _in_own_scope(node)


def _bound_by(node: ast.AST) -> list[str]:
    if isinstance(node, _Function | ast.ClassDef):
        return [node.name]
    if isinstance(node, ast.alias):
        return [node.asname or node.name]
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return [node.id]
    return []


def _is_self(node: ast.expr) -> bool:
    return isinstance(node, ast.Name) and node.id == "self"
