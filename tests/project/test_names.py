"""A class's name says which class it is."""

import ast
from collections import Counter
from pathlib import Path

import jido

# Each backend and each engine has one class of this name, by which it is found.
PLUG_POINTS = {"Adapter", "Engine", "Quantizer"}


def test_no_two_classes_share_a_name():
    trees = (ast.parse(file.read_bytes()) for file in Path(jido.__file__).parent.rglob("*.py"))
    nodes = (node for tree in trees for node in ast.walk(tree))
    counts = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert counts.keys() >= PLUG_POINTS
    repeated = {name for name, count in counts.items() if count > 1}
    assert repeated - PLUG_POINTS == set()
