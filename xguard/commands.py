"""What each subcommand does: open files, make one call, and write its result whole."""

import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import dask
import torch
import xarray as xr

import xguard
from xguard.api.stations_alone import has_no_record
from xguard.arguments import listed
from xguard.execution.devices import choose_device, describe_device
from xguard.execution.restart import RestartFile
from xguard.execution.store import MARK, Store
from xguard.files import locked, replacing, require_apart
from xguard.grid.axes import find_axes
lazy from xguard.demo import run_demo

LOCAL_SCHEDULERS = ("threads", "processes", "synchronous")
PARSERS: dict[str, Callable[[Any], Any]] = {
    "match": dict,
    "columns": dict,
    "bias": lambda text: None if text == "none" else text,
    "background": lambda text: text != "none" and float(text),
    "good_flags": lambda flags: "all" if flags == ["all"] else flags,
}


def fit(
    output: Path, overwrite: bool = False, scheduler: str | None = None, **options: Any
) -> None:
    checkpoint = output.with_name(f"{output.name}.checkpoint")
    with _writing(output, overwrite, options["grid"]), _scheduled(scheduler):
        model = xguard.fit(_record(options), checkpoint=checkpoint, **options)
        if model.training.get("interrupted"):
            raise KeyboardInterrupt
        model.save(output)
        checkpoint.unlink(missing_ok=True)
    print(f"Wrote {output}")


def forecast(**options: Any) -> None:
    _require_new_output(options)
    ds = _record(options)
    if "start" in options:
        starts = _times(ds, options["start"])
        options["start"] = starts[0] if len(starts) == 1 else starts
    _sample(partial(xguard.forecast, ds), **options)


def assimilate(**options: Any) -> None:
    _require_new_output(options)
    ds = _record(options)
    alone = not {"model", "restart"} & set(options) and has_no_record(ds, observed="obs" in options)
    if "time" in options:
        options["time"] = slice(*(options["time"] if alone else _times(ds, options["time"])))
    _sample(partial(xguard.assimilate, ds), resumable=not alone, **_read(options))


def verify(
    ensemble: Path,
    reference: list[Path],
    output: Path | None = None,
    overwrite: bool = False,
    scheduler: str | None = None,
    **options: Any,
) -> None:
    source = reference[0] if len(reference) == 1 else reference
    inputs = ensemble, reference, options.get("bias"), options.get("model")
    with _writing(output, overwrite, inputs) if output else nullcontext(), _scheduled(scheduler):
        scores = xguard.verify(_open([ensemble], lazy=True), source, **_read(options)).compute()
        if output:
            _write_netcdf(scores, output)
    plain = scores.drop_dims(
        [d for d in scores.dims if str(d).endswith(("rank", "threshold", "probability"))]
    )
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
    """Open the grid, and take the arguments that select from it out of `options`."""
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


def _require_new_output(options: dict[str, Any]) -> None:
    """Refuse an output that is one of the command's other files, even with --overwrite."""
    others = ("grid", "obs", "model", "bias", "forcing", "restart")
    require_apart("--output", options["output"], [options.get(name) for name in others])


@contextmanager
def _writing(output: Path, overwrite: bool, inputs: object = None) -> Iterator[None]:
    """Hold the file `output` against other jobs, provided that it may be written."""
    require_apart("--output", output, [inputs])
    with locked(output):
        if output.exists() and not overwrite:
            raise FileExistsError(f"{output} exists. Give another --output, or --overwrite.")
        if output.is_dir():
            raise IsADirectoryError(f"{output} is a folder. Give another --output.")
        yield


def _staging(output: Path) -> Path:
    return output.with_name(f"{output.name}.xguard-staged")


def _sample(
    call: Callable[..., xr.Dataset],
    output: Path,
    overwrite: bool = False,
    scheduler: str | None = None,
    resumable: bool = True,
    **options: Any,
) -> None:
    """Make the call. A NetCDF file cannot be resumed, so a `resumable` one goes through a store."""
    if output.suffix not in (".zarr", ".nc") or (output.suffix == ".zarr" and "restart" in options):
        raise ValueError(f"--output {output}: give a .nc file, or without --restart a .zarr store.")
    if "chunks" in options:
        options["chunks"] = {dim: int(size) for dim, size in options["chunks"]}
    if "forcing" in options:
        options["forcing"] = _open([options["forcing"]])
    with ExitStack() as stack:
        stack.enter_context(_scheduled(scheduler))
        if output.suffix == ".zarr":
            call(store=output, overwrite=overwrite, **options)
        else:
            stack.enter_context(_writing(output, overwrite))
            store = _staging(output) if resumable and "restart" not in options else None
            if not resumable:
                options.setdefault("chunks", "auto")
            if "restart" in options:  # The cycle advances only once its output is safely written.
                options["restart"] = stack.enter_context(RestartFile(options["restart"]))
            _write_netcdf(call(store=store, overwrite=overwrite, **options), output)
            if store:
                shutil.rmtree(store)
    print(f"Wrote {output}")


def _write_netcdf(ds: xr.Dataset, output: Path) -> None:
    with replacing(output) as draft:
        ds.to_netcdf(draft, engine="netcdf4")
