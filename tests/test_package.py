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
    {"calls"},
    {"catalogue", "model", "diagnostics", "datasets", "plots"},
    {"dispatch"},
    {"observations"},
    {"labels"},
    {"sampling"},
    {"priors"},
    {"version", "download", "files", "arguments"},
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer}
FORBIDDEN = {
    "priors": {"xarray", "pandas", "dask", "scipy"},
    "sampling": {"xarray", "pandas", "dask", "scipy"},
    "dispatch": {"xarray", "pandas"},
}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_point_down_the_layers():
    for path in ROOT.rglob("*.py"):
        layer = path.relative_to(ROOT).parts[0].removesuffix(".py")
        for package, *rest in imported(path):
            assert package not in FORBIDDEN.get(layer, ()), f"{path} imports {package}"
            if package == "xguard" and rest:
                assert DEPTH[rest[0]] >= DEPTH[layer], f"{path} imports {rest[0]}"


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
