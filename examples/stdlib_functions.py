"""The documented functions of Python's standard library, as text that every machine has."""

import ast
import sysconfig
from pathlib import Path
from typing import NamedTuple

_LEFT_OUT = {"site-packages", "test", "tests", "idlelib", "lib2to3", "turtledemo"}


class Function(NamedTuple):
    module: str  # the top-level one
    docstring: str
    code: str  # without the docstring


def functions() -> list[Function]:
    """Each has a docstring of at least five words that no other has."""
    root, found = Path(sysconfig.get_path("stdlib")), {}
    folders = [path for path in root.iterdir() if path.is_dir() and path.name not in _LEFT_OUT]
    for path in sorted([*root.glob("*.py"), *(x for each in folders for x in each.glob("*.py"))]):
        module = path.relative_to(root).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_bytes())):
            text = ast.get_docstring(node) if isinstance(node, ast.FunctionDef) else None
            if (
                isinstance(node, ast.FunctionDef)
                and text
                and len(text.split()) >= 5
                and node.body[1:]
            ):
                node.body = node.body[1:]
                found.setdefault(text, Function(module, text, ast.unparse(node)))
    return list(found.values())
