import ast
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import xguard

ROOT = Path(xguard.__file__).parent
LAYERS = [
    {"__init__", "__main__", "accessor", "cli", "commands", "demo"},
    {"api"},
    {"verification", "datasets"},
    {"diagnostics", "execution"},
    {"observations"},
    {"catalogue", "model", "transform", "dynamics"},
    {"plots"},
    {"observations.io"},
    {"training", "guard"},
    {"assimilation"},
    {"priors"},
    {"nn"},
    {"grid"},
    {"version", "files", "arguments", "registry", "trees", "krylov", "summary", "cache"},
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer}
TENSORS_ONLY = ("nn", "priors", "assimilation", "guard")
FORBIDDEN = {layer: {"xarray", "pandas", "dask", "scipy"} for layer in TENSORS_ONLY}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def layer_of(parts):
    return "observations.io" if tuple(parts[:2]) == ("observations", "io") else parts[0]


def test_imports_point_down_the_layers():
    for path in ROOT.rglob("*.py"):
        layer = layer_of(path.relative_to(ROOT).with_suffix("").parts)
        for package, *rest in imported(path):
            assert package not in FORBIDDEN.get(layer, ()), f"{path} imports {package}"
            if package == "xguard" and rest:
                assert DEPTH[layer_of(rest)] >= DEPTH[layer], f"{path} imports {rest[0]}"


def test_no_two_files_or_classes_share_a_name():
    paths = [path for path in ROOT.rglob("*.py") if path.stem != "__init__"]
    trees = (ast.parse(path.read_text(encoding="utf-8")) for path in paths)
    classes = [node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)]
    for names in ([path.stem for path in paths], classes):
        assert not {name for name in names if names.count(name) > 1}


def test_importing_registers_the_accessor_without_torch():
    code = "import sys, xarray, xguard; xarray.DataArray().guard; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.parametrize(
    "name", ["fit", "forecast", "assimilate", "stats", "plot", "verify", "cross_validate"]
)
def test_each_method_is_a_function(record, name):
    method, function = getattr(record.guard, name), getattr(xguard, name)
    assert method.__doc__ == function.__doc__
    assert (
        list(inspect.signature(method).parameters)
        == list(inspect.signature(function).parameters)[1:]
    )


def test_shipped_weights_are_small_and_have_recipes():
    shipped = list((ROOT / "shipped").iterdir())
    assert 0 < sum(path.stat().st_size for path in shipped) < 10e6
    for path in shipped:
        recipe = f"train_{path.stem.replace('-', '_')}.py"
        assert (Path(__file__).parents[1] / "examples" / recipe).exists()
