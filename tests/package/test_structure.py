"""The package's modules import each other in one direction, and keep their private names to themselves."""

import ast
import graphlib
import importlib.util
from collections import Counter
from pathlib import Path

import kvstore

PACKAGE = Path(kvstore.__file__).parent
TREES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
}
# The extension, the operators that are no part of the interface, and Python's public names with an underscore.
SHARED = {"_C", "_mass", "_anchors", "_summarize", "_decode", "_prefill", "_retrieve", "_linear", "_count", "_choose"}
SHARED |= {"_replace", "_make", "_fields", "_exit"}
# Where other libraries' private names may stand.
FOREIGN = ("kvstore.hf.compat", "kvstore.native.operators", "kvstore.native.fused", "kvstore.native.graphs")
FOREIGN += ("kvstore.native.pages", "kvstore.native.memory")


def nodes(tree, *kinds):
    return [node for node in ast.walk(tree) if isinstance(node, kinds)]


def imports(name):
    found = set()
    for node in nodes(TREES[name], ast.ImportFrom):
        base = importlib.util.resolve_name("." * node.level + (node.module or ""), name.rpartition(".")[0])
        found |= {f"{base}.{alias.name}" if f"{base}.{alias.name}" in TREES else base for alias in node.names}
    return found & TREES.keys()


def test_imports_run_in_no_circle():
    order = list(graphlib.TopologicalSorter({name: imports(name) for name in TREES}).static_order())
    assert order.index("kvstore.blocks.pool") < order.index("kvstore.cache") < order.index("kvstore.hf.patch")


def test_no_private_name_is_used_outside_its_file():
    strays = []
    for name, tree in TREES.items():
        own = {node.name for node in nodes(tree, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)}
        own |= {node.attr for node in nodes(tree, ast.Attribute) if isinstance(node.ctx, ast.Store)}
        used = {node.attr for node in nodes(tree, ast.Attribute)} - own
        used |= {alias.name for node in nodes(tree, ast.ImportFrom) for alias in node.names}
        private = {each for each in used if each.startswith("_") and not each.endswith("__")} - SHARED
        strays += [(name, each) for each in private if name not in FOREIGN]
    assert strays == []


def test_no_two_classes_have_one_name():
    names = Counter(node.name for tree in TREES.values() for node in nodes(tree, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_the_engine_knows_no_model_library():
    for name in (name for name in TREES if name.startswith("kvstore.engine")):
        modules = [node.module or "" for node in nodes(TREES[name], ast.ImportFrom)]
        modules += [alias.name for node in nodes(TREES[name], ast.Import) for alias in node.names]
        assert [module for module in modules if module.startswith(("transformers", "kvstore.hf"))] == [], name
