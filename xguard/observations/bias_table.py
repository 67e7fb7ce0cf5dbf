"""Stations' biases and errors as a Dataset, to be saved and used again."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
from scipy.spatial import KDTree

from xguard.arguments import listed
from xguard.grid.gridded import Gridded
from xguard.grid.units import conversion
from xguard.grid.variables import ground_height
from xguard.observations.bias import TERMS, StationBias
from xguard.observations.operator import locate
from xguard.observations.representativeness import RepresentativenessError
from xguard.observations.sufficient_statistics import distinct
from xguard.observations.table import PLACE, SIZES
from xguard.transform import StateTransform

VERSION = 1
MARK = "xguard_bias_version"
EXTENT = ["layer", *SIZES, "duration"]
SAME_PLACE = 0.01  # Positions that differ by less than this share of a cell are the same.

type BiasTable = xr.Dataset | pd.DataFrame | str | os.PathLike[str]


@dataclass(frozen=True)
class SavedBias:
    """The biases and errors of a table. Its sites may lack a name or a place."""

    biases: StationBias
    altitude: np.ndarray  # This is in metres, or NaN.
    shared: RepresentativenessError | None = None

    def find(self, rows: pd.DataFrame) -> np.ndarray:
        """Return each row's site, or -1."""
        sites, (codes, firsts) = self.biases.sites, distinct(rows)
        if sites.empty or rows.empty:
            return np.full(len(rows), -1)
        both = pd.concat([sites, rows.iloc[firsts][sites.columns]], ignore_index=True)
        names = [name for name in ("quantity", "station") if name in sites]
        kind = both[names].astype(str).groupby(names).ngroup()
        points = np.column_stack([kind, both.drop(columns=names).to_numpy(float)])
        points = np.nan_to_num(points, nan=-1e6)
        distance, site = KDTree(points[: len(sites)]).query(points[len(sites) :])
        return np.where(distance < SAME_PLACE, site, -1)[codes]


def to_table(
    biases: StationBias,
    shared: RepresentativenessError,
    places: xr.Dataset,
    units: dict[str, tuple[str, float]],
) -> xr.Dataset:
    """Label the biases at `places`. `units` holds each variable's units and power."""
    sites = biases.sites
    shared = shared.of(shared.find(sites.assign(site=np.arange(len(sites)))), sites)
    table = xr.Dataset(
        {
            "variable": ("site", sites["quantity"].to_numpy(object)),
            "bias": ("site", biases.weights[:, 0]),
            "error": ("site", np.sqrt(biases.noise)),
            "units": ("site", np.array([units[name][0] for name in sites["quantity"]], object)),
            "power": ("site", [units[name][1] for name in sites["quantity"]]),
            "bias_cycle": (("site", "harmonic"), biases.weights[:, 1:]),
            "bias_covariance": (("site", "term", "other_term"), biases.covariance),
            "error_cycle": (("site", "harmonic"), shared.cycle),
            "error_persistence": ("site", shared.persistence),
            "error_correlation_root": (("site", "mode"), shared.root),
            **{name: ("site", sites[name].to_numpy(float)) for name in EXTENT},
        },
        {"harmonic": list(TERMS[1:]), "station": ("site", sites["station"].to_numpy(object))},
        {MARK: VERSION},
    )
    # A thermometer's `height` must not replace that of an area mean's box.
    places = places.rename({name: f"station_{name}" for name in places if name in table})
    return table.assign_coords({name: ("site", v.values, v.attrs) for name, v in places.items()})


def saved_bias(bias: BiasTable | None, transform: StateTransform) -> SavedBias | None:
    """Read the table in `bias=`, unless that is None or asks for the bias to be estimated."""
    if bias is None or (isinstance(bias, str) and bias == "station"):
        return None
    return from_table(bias, transform.gridded, transform.powers)


def from_table(source: BiasTable, gridded: Gridded, powers: dict[str, float]) -> SavedBias:
    """Read what `to_table` made, or any table of `bias` by `station` or place, such as feedback."""
    table = open_table(source)
    (dim,) = table["bias"].dims
    table = table.isel({dim: table["bias"].notnull().values})
    count = table.sizes[dim]
    if "variable" not in table and len(gridded.variables) > 1:
        raise ValueError("The table in bias= needs a column 'variable', as the grid has several.")

    def column(name: str, default: object) -> np.ndarray:
        return table[name].values if name in table else np.full(count, default)

    sites = pd.DataFrame({"quantity": column("variable", str(gridded.variables[0])).astype(str)})
    if "station" in table:
        sites["station"] = pd.Series(table["station"].values).fillna("").astype(str)
    if {"lat", "lon"} <= set(table.variables) or set(gridded.grid.dims) <= set(table.variables):
        index = locate(table, gridded.grid)
        sites[PLACE[: index.shape[1]]] = index
    if len(sites.columns) == 1:
        raise ValueError("The table in bias= needs a column 'station', or 'lat' and 'lon'.")
    # In other tables, and as a coordinate, `height` is that of the instrument.
    extent = [name for name in EXTENT if name in table.data_vars and MARK in table.attrs]
    sites = sites.assign(**{name: table[name].values for name in extent})

    own_units = column("units", table["bias"].attrs.get("units", ""))
    factor = _unit_factors(
        sites["quantity"].to_numpy(), own_units, column("power", 1.0), gridded, powers
    )
    weights, covariance = np.zeros((count, len(TERMS))), np.zeros((count, len(TERMS), len(TERMS)))
    weights[:, 0], noise = table["bias"].values, column("error", np.nan).astype(float) ** 2
    ground = ground_height(table)
    altitude = table[ground[0]].values * ground[1] if ground else np.full(count, np.nan)
    if MARK not in table.attrs:  # A plain table may have one row for each report.
        site = sites.groupby(list(sites), dropna=False).ngroup()
        means = (
            pd.DataFrame(
                {"bias": weights[:, 0] * factor, "noise": noise * factor**2, "altitude": altitude}
            )
            .groupby(site)
            .mean()
        )
        weights, sites = weights[: len(means)], sites.groupby(site).first()
        weights[:, 0] = means["bias"]
        return SavedBias(
            StationBias(sites, weights, covariance[: len(means)], means["noise"].to_numpy()),
            means["altitude"].to_numpy(),
        )
    weights[:, 1:], covariance = table["bias_cycle"].values, table["bias_covariance"].values
    biases = StationBias(
        sites, weights * factor[:, None], covariance * factor[:, None, None] ** 2, noise * factor**2
    )
    shared = (
        table[f"error_{name}"].values for name in ("correlation_root", "persistence", "cycle")
    )
    return SavedBias(biases, altitude, RepresentativenessError(sites, *shared))


def powers_in(table: xr.Dataset) -> dict[str, float]:
    """Return the power of each variable that a table describes, if it says."""
    if "power" not in table or "variable" not in table:
        return {}
    return dict(
        zip(map(str, table["variable"].values), table["power"].values.tolist(), strict=True)
    )


def open_table(source: BiasTable) -> xr.Dataset:
    if isinstance(source, str | os.PathLike) and (path := Path(source).expanduser()).is_file():
        source = xr.load_dataset(path, engine="netcdf4")
    elif isinstance(source, os.PathLike) or (isinstance(source, str) and Path(source).suffix):
        raise FileNotFoundError(f"There is no table of biases {source}. Save one from learn_bias.")
    if isinstance(source, pd.DataFrame):
        frame = source.reset_index(drop=not any(source.index.names))
        source = xr.Dataset({name: ("site", frame[name].to_numpy()) for name in frame})
    if not isinstance(source, xr.Dataset) or "bias" not in source or source["bias"].ndim != 1:
        shown = listed(source.variables) if isinstance(source, xr.Dataset) else repr(source)
        raise ValueError(
            f"bias={shown}: give 'station', None to trust the stations, or a table with a column "
            "'bias', such as learn_bias makes, or the path of one in NetCDF."
        )
    if (version := source.attrs.get(MARK, VERSION)) > VERSION:
        raise ValueError(
            f"The table in bias= has format {version}, and this xguard reads up to {VERSION}. "
            "Upgrade xarray-guard."
        )
    return source


def _unit_factors(
    names: np.ndarray,
    units: np.ndarray,
    power: np.ndarray,
    gridded: Gridded,
    powers: dict[str, float],
) -> np.ndarray:
    factor = np.ones(len(names))
    for (name, own), rows in (
        pd.DataFrame({"name": names, "units": units})
        .fillna("")
        .groupby(["name", "units"])
        .indices.items()
    ):
        if name in powers and not np.allclose(power[rows], powers[name]):
            raise ValueError(
                f"The table in bias= is for {name!r} to the power {power[rows][0]:.3g}, and the "
                f"model takes it to the power {powers[name]:.3g}. Call learn_bias with this model."
            )
        if name in powers:
            wanted = gridded.units(gridded.variables[list(powers).index(name)])
            factor[rows] = conversion(own, wanted, f"The bias of {name!r}")[0] ** powers[name]
    return factor
