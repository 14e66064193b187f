"""Imports point one way, and the public names are all there."""

import ast
from pathlib import Path

import jaxref

# A part may import those of its own level and below.
LEVELS = [
    {"arrays", "errors", "precision", "spec", "state", "strict_json", "tokens", "weights", "writing"},
    {"architectures", "checkpoint", "hooks", "kernels", "layers", "loading", "model"},
    {"running", "ops", "text"},
    {"reference", "pure", "gradients", "subject", "input_files", "inventory", "generation"},
    {"evaluation"},
    {"comparison", "diagnosis", "testing"},
    {"cli", "__init__", "__main__"},
]
LEVEL_OF = {part: level for level, parts in enumerate(LEVELS) for part in parts}
PACKAGE = Path(jaxref.__file__).parent


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)


def test_imports_point_down():
    for file in PACKAGE.rglob("*.py"):
        part = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for package, *inner in imports_of(file):
            assert package not in ("jaxref_training", "torch", "transformers"), file
            if package == "jaxref" and inner and inner[0] != "__version__":
                assert LEVEL_OF[inner[0]] <= LEVEL_OF[part], (file, inner)
                assert part != "layers" or inner[0] not in ("architectures", "checkpoint", "model"), (file, inner)


def test_the_names_that_type_checkers_see_are_those_that_load():
    declared = {inner[-1] for package, *inner in imports_of(PACKAGE / "__init__.py") if package == "jaxref"}
    assert declared == {*jaxref.__all__, "open"}
    assert all(getattr(jaxref, name).__name__.endswith(name) for name in declared)
