"""Imports point one way, and the public names are all there."""

import ast
import graphlib
from pathlib import Path

import jaxref

PACKAGE = Path(jaxref.__file__).parent


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)


def graph_of_parts():
    """For each package and top-level module, the others that it imports."""
    graph = {}
    for file in PACKAGE.rglob("*.py"):
        part = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for package, *inner in imports_of(file):
            assert package not in ("jaxref_training", "torch", "transformers"), file
            if package == "jaxref" and inner and inner[0] not in ("__version__", part):
                graph.setdefault(part, set()).add(inner[0])
    return graph


def test_no_two_parts_import_each_other_even_through_others():
    order = list(graphlib.TopologicalSorter(graph_of_parts()).static_order())  # which raises at a cycle
    assert order.index("kernels") < order.index("layers") < order.index("running") < order.index("cli")


def test_layers_know_no_file_and_files_know_no_model():
    graph = graph_of_parts()
    assert graph["layers"] <= {"errors", "hooks", "kernels", "weights"}
    assert graph["checkpoint"] <= {"errors", "weights"}


def test_every_public_name_loads():
    assert {"Reference", "check", "ops"} < {*jaxref.__all__}
    assert all(getattr(jaxref, name).__name__.endswith(name) for name in (*jaxref.__all__, "open", "plots"))
