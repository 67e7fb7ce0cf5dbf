"""What each subcommand does: open files, make one call, and write its result whole."""

import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import dask
import torch
import xarray as xr

import xguard
from xguard.arguments import listed
from xguard.execution.devices import choose_device, describe_device
from xguard.execution.store import MARK, Store
from xguard.files import replacing
from xguard.grid.axes import find_axes

LOCAL_SCHEDULERS = ("threads", "processes", "synchronous")
PARSERS: dict[str, Callable[[Any], Any]] = {
    "match": dict,
    "bias": lambda text: None if text == "none" else text,
    "background": lambda text: text != "none" and float(text),
    "good_flags": lambda flags: "all" if flags == ["all"] else flags,
}


def fit(
    output: Path, overwrite: bool = False, scheduler: str | None = None, **options: Any
) -> None:
    _require_free(output, overwrite)
    checkpoint = output.with_name(f"{output.name}.checkpoint")
    with _scheduled(scheduler):
        model = xguard.fit(_record(options), checkpoint=checkpoint, **options)
    if model.training.get("interrupted"):
        raise KeyboardInterrupt
    model.save(output)
    checkpoint.unlink(missing_ok=True)
    print(f"Wrote {output}")


def forecast(**options: Any) -> None:
    ds = _record(options)
    if "start" in options:
        starts = _times(ds, options["start"])
        options["start"] = starts[0] if len(starts) == 1 else starts
    _sample(partial(xguard.forecast, ds), **options)


def assimilate(**options: Any) -> None:
    ds = _record(options)
    if "time" in options:
        options["time"] = slice(*_times(ds, options["time"]))
    _sample(partial(xguard.assimilate, ds), **_read(options))


def verify(
    ensemble: Path,
    reference: list[Path],
    output: Path | None = None,
    overwrite: bool = False,
    scheduler: str | None = None,
    **options: Any,
) -> None:
    if output:
        _require_free(output, overwrite)
    source = reference[0] if len(reference) == 1 else reference
    with _scheduled(scheduler):
        scores = xguard.verify(_open([ensemble], lazy=True), source, **_read(options)).compute()
    if output:
        _write_netcdf(scores, output)
    plain = scores.drop_dims([d for d in scores.dims if str(d).endswith(("rank", "threshold"))])
    print(
        (plain.to_dataframe() if plain.dims else plain.to_pandas()).to_string(
            float_format="{:.4g}".format
        )
    )


def _read(options: dict[str, Any]) -> dict[str, Any]:
    return options | {
        name: read(options[name]) for name, read in PARSERS.items() if name in options
    }


def info(path: str | None = None) -> None:
    if path is None:
        print(
            *(f"{name} {version(name)}" for name in ("xarray-guard", "torch", "xarray", "dask")),
            sep="\n",
        )
        device = describe_device(choose_device(None), None)
        print(f"device {device}, {torch.get_num_threads()} threads")
    elif Path(path).suffix not in (".zarr", ".nc"):
        print(xguard.load(path))
    elif any(Store(own, False).unfinished.exists() for own in (Path(path), _staging(Path(path)))):
        raise ValueError(f"{path} is unfinished. The command that began it carries on.")
    else:
        with _open([Path(path)]) as ds:
            ds.attrs.pop(MARK, None)
            print(ds)


def demo(seed: int = 0) -> None:
    from xguard.demo import run_demo

    run_demo(Path(), seed)


def _open(paths: Sequence[Path], *, lazy: bool = False) -> xr.Dataset:
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(f"There is no {path}.")
    engine = "zarr" if paths[0].is_dir() else "netcdf4"
    if len(paths) == 1:
        return xr.open_dataset(paths[0], engine=engine, chunks={} if lazy else None)
    shared: dict[str, Any] = {"data_vars": "minimal", "coords": "minimal", "compat": "no_conflicts"}
    return xr.open_mfdataset(list(paths), engine=engine, join="exact", **shared)


def _record(options: dict[str, Any]) -> xr.Dataset:
    """Takes its arguments out of `options`."""
    ds = _open(options.pop("grid"))
    if names := options.pop("variables", None):
        if stray := set(names) - set(ds.data_vars):
            raise ValueError(
                f"--variables names {listed(stray)}, but the grid has {listed(ds.data_vars)}."
            )
        space = {dim for name in names for dim in find_axes(ds[[name]]).space}
        forcing = options.get("forcing")
        kept = [*names, *(forcing if isinstance(forcing, list) else ())]
        fields = [n for n in ds.data_vars if space < set(ds[n].dims) and n not in kept]
        ds = ds.drop_vars(fields)
    if ends := options.pop("period", None):
        ds = ds.sel({find_axes(ds).time: slice(*_times(ds, ends))})
    return ds


def _times(ds: xr.Dataset, texts: Sequence[str]) -> list[Any]:
    numeric = ds[find_axes(ds).time].dtype.kind in "fiu"
    return [float(text) if numeric else text for text in texts]


@contextmanager
def _scheduled(scheduler: str | None) -> Iterator[None]:
    if scheduler is None or scheduler in LOCAL_SCHEDULERS:
        with dask.config.set({"scheduler": scheduler} if scheduler else {}):
            yield
        return
    if ":" not in scheduler and not Path(scheduler).is_file():
        raise ValueError(
            f"--scheduler {scheduler}: give one of {listed(LOCAL_SCHEDULERS)}, an address such as "
            "tcp://host:8786, or a scheduler file that exists."
        )
    try:
        from distributed import Client
    except ImportError as error:
        raise RuntimeError("A cluster needs distributed. Install xarray-guard[cluster].") from error
    path = Path(scheduler)
    with Client(json.loads(path.read_bytes())["address"] if path.is_file() else scheduler):
        yield


def _require_free(output: Path, overwrite: bool) -> None:
    if output.exists() and not overwrite:
        raise FileExistsError(f"{output} exists. Give another --output, or --overwrite.")
    if output.is_dir():
        raise IsADirectoryError(f"{output} is a folder. Give another --output.")
    output.parent.mkdir(parents=True, exist_ok=True)


def _staging(output: Path) -> Path:
    return output.with_name(f"{output.name}.xguard-staged")


def _sample(
    call: Callable[..., xr.Dataset],
    output: Path,
    overwrite: bool = False,
    scheduler: str | None = None,
    **options: Any,
) -> None:
    """NetCDF cannot be written in parallel or resumed, so it is copied from a store at the end."""
    if output.suffix not in (".zarr", ".nc") or (output.suffix == ".zarr" and "restart" in options):
        raise ValueError(f"--output {output}: give a .nc file, or without --restart a .zarr store.")
    if "chunks" in options:
        options["chunks"] = {dim: int(size) for dim, size in options["chunks"]}
    if "forcing" in options:
        options["forcing"] = _open([options["forcing"]])
    if output.suffix == ".nc":
        _require_free(output, overwrite)
    store = (
        output if output.suffix == ".zarr" else None if "restart" in options else _staging(output)
    )
    with _scheduled(scheduler):
        result = call(store=store, overwrite=overwrite, **options)
    if store != output:
        _write_netcdf(result, output)
        if store:
            shutil.rmtree(store)
    print(f"Wrote {output}")


def _write_netcdf(ds: xr.Dataset, output: Path) -> None:
    with replacing(output) as draft:
        ds.to_netcdf(draft, engine="netcdf4")
