"""Type checkers see the same public names as Python does."""

import ast
from pathlib import Path

import runner


def test_each_public_name_is_imported_for_type_checkers():
    tree = ast.parse(Path(runner.__file__).read_text(encoding="utf-8"))
    block = next(node for node in tree.body if isinstance(node, ast.If))
    declared = {
        alias.asname: node.module for node in block.body if isinstance(node, ast.ImportFrom) for alias in node.names
    }
    assert declared == {name: getattr(runner, name).__module__ for name in runner.__all__}
