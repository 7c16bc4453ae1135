import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "metaopt"
LAYERS = "cli", "reporting", "training", "learners", "tasks", "optimizers", "optimizees", "kernels", "data"
HOMES = {
    "hydra": "cli/",
    "omegaconf": "cli/",
    "wandb": "reporting/loggers.py",
    "matplotlib": "reporting/",
    "triton": "kernels/",
    "llvmlite": "kernels/",
}


def imported(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.fixture(scope="module")
def imports():
    """Each file with each name that it imports, at its top or in a function. The entry points may import anything."""
    paths = sorted({*PACKAGE.rglob("*.py")} - {*PACKAGE.glob("__*__.py")})
    return [(path.relative_to(PACKAGE), name) for path in paths for name in imported(path)]


def depth(name):
    """The package's own top-level modules lie beneath all layers."""
    return LAYERS.index(name) if name in LAYERS else len(LAYERS)


def test_every_subpackage_is_a_layer():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == {*LAYERS}


def test_imports_point_down(imports):
    own = [(path, name) for path, name in imports if name[0] == "metaopt"]
    assert len(own) > 100
    assert not [(path, name) for path, name in own if len(name) < 2 or depth(name[1]) < depth(path.parts[0])]


def test_a_framework_is_known_in_one_place(imports):
    assert not [(path, name) for path, name in imports if not path.as_posix().startswith(HOMES.get(name[0], ""))]
