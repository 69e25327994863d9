"""Imports point one way."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "pyrobcnn"
# From the bottom up. The modules directly in the package lie below them all.
LAYERS = [
    "passes",
    "core",
    "likelihoods",
    "models",
    "guides",
    "storage",
    "data",
    "export",
    "inference",
    "evaluation",
    "estimators",
    "cli",
]


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_none_above_it(layer):
    nodes = [
        node
        for path in (PACKAGE / layer).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
    ]
    names = {
        f"{node.module}.{alias.name}"
        for node in nodes
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    }
    used = {name.split(".")[1] for name in names if name.startswith("pyrobcnn.")}
    assert used
    assert used.isdisjoint(LAYERS[LAYERS.index(layer) + 1 :])
