"""import-linter checks the direction of imports, and ruff the use of private attributes."""

import ast
from pathlib import Path

import fastdeploy_vl


def test_no_module_imports_another_s_private_name():
    trees = {path: ast.parse(path.read_bytes()) for path in Path(fastdeploy_vl.__file__).parent.rglob("*.py")}
    imports = [
        (path, node)
        for path, tree in trees.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom)
    ]
    names = [(path.name, name.name) for path, node in imports for name in node.names]
    assert names
    assert [(file, name) for file, name in names if name.startswith("_") and not name.endswith("__")] == []
