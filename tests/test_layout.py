"""Imports point one way."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "pyrobcnn"
# From the bottom up. The modules directly in the package lie below them all.
LAYERS = [
    "passes",
    "likelihoods",
    "models",
    "guides",
    "storage",
    "data",
    "export",
    "prediction",
    "training",
    "evaluation",
    "estimators",
    "cli",
]


def name_of(path):
    return ".".join(["pyrobcnn", *path.relative_to(PACKAGE).with_suffix("").parts]).removesuffix(".__init__")


FILES = {
    name_of(path): ast.parse(path.read_text("utf-8"))
    for path in [
        *PACKAGE.glob("*.py"),
        *(path for layer in LAYERS for path in (PACKAGE / layer).rglob("*.py")),
    ]
}


def imported(tree):
    """The modules of ours that a file imports, wherever in it that is."""
    nodes = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    pairs = [(f"{node.module}.{alias.name}", node.module) for node in nodes for alias in node.names]
    return {whole if whole in FILES else module for whole, module in pairs} & FILES.keys()


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_none_above_it(layer):
    trees = [tree for name, tree in FILES.items() if name.startswith(f"pyrobcnn.{layer}")]
    used = {name.split(".")[1] for tree in trees for name in imported(tree) - {"pyrobcnn"}}
    assert used
    assert used.isdisjoint(LAYERS[LAYERS.index(layer) + 1 :])


def test_no_import_goes_round_in_a_circle():
    graph = {name: imported(tree) - {name} for name, tree in FILES.items() if name != "pyrobcnn"}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > 100


def test_private_names_of_torch_are_in_one_file():
    private = re.compile(
        r"\b(torch|nn|F)(\.\w+)*\._[a-zA-Z]|from torch\S* import .*\b_[a-zA-Z]"
        r"|\._(modules|parameters|buffers|version|base)\b"
    )
    users = {name for name, tree in FILES.items() if private.search(ast.unparse(tree).replace("self._", ""))}
    assert users == {"pyrobcnn.torch_internals"}
