"""Stations' biases and errors as a Dataset, to be saved and used again."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd
import xarray as xr
from scipy.spatial import KDTree

from xguard.labels.axes import listed
from xguard.labels.gridded import Gridded
from xguard.labels.units import conversion
from xguard.observations.footprint import PLACE, SIZES
from xguard.observations.ledger import distinct
from xguard.observations.operator import locate
from xguard.observations.shared_errors import SharedErrors
from xguard.observations.stations import TERMS, Habits

VERSION = 1
MARK = "xguard_bias_version"
EXTENT = ["layer", *SIZES, "duration"]
SAME_PLACE = 0.01  # cells

BiasTable: TypeAlias = xr.Dataset | pd.DataFrame | str | os.PathLike[str]


@dataclass(frozen=True)
class SavedHabits:
    """Both are for the same sites, which may lack a name or a place."""

    habits: Habits
    shared: SharedErrors | None = None

    def find(self, rows: pd.DataFrame) -> np.ndarray:
        """Each row's site, or -1."""
        sites, (codes, firsts) = self.habits.sites, distinct(rows)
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
    habits: Habits, shared: SharedErrors, places: xr.Dataset, units: dict[str, tuple[str, float]]
) -> xr.Dataset:
    """`places` are those of the sites. `units` holds each variable's, and its prior's power."""
    sites = habits.sites
    shared = shared.of(shared.find(sites.assign(site=np.arange(len(sites)))), sites)
    table = xr.Dataset(
        {
            "variable": ("site", sites["quantity"].to_numpy(object)),
            "bias": ("site", habits.weights[:, 0]),
            "error": ("site", np.sqrt(habits.noise)),
            "units": ("site", np.array([units[name][0] for name in sites["quantity"]], object)),
            "power": ("site", [units[name][1] for name in sites["quantity"]]),
            "bias_cycle": (("site", "harmonic"), habits.weights[:, 1:]),
            "bias_covariance": (("site", "term", "other_term"), habits.doubt),
            "error_cycle": (("site", "harmonic"), shared.cycle),
            "error_persistence": ("site", shared.persistence),
            "error_correlation_root": (("site", "mode"), shared.root),
            **{name: ("site", sites[name].to_numpy(float)) for name in EXTENT},
        },
        {"harmonic": list(TERMS[1:]), "station": ("site", sites["station"].to_numpy(object))},
        {MARK: VERSION},
    )
    return table.assign_coords({name: ("site", v.values, v.attrs) for name, v in places.items()})


def from_table(source: BiasTable, gridded: Gridded, powers: dict[str, float]) -> SavedHabits:
    """Also reads a plain table of `bias` by `station` or place, such as a feedback table."""
    table = _open(source)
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
    sites = sites.assign(**{name: table[name].values for name in EXTENT if name in table})

    own_units = column("units", table["bias"].attrs.get("units", ""))
    factor = _factors(
        sites["quantity"].to_numpy(), own_units, column("power", 1.0), gridded, powers
    )
    weights, doubt = np.zeros((count, len(TERMS))), np.zeros((count, len(TERMS), len(TERMS)))
    weights[:, 0], noise = table["bias"].values, column("error", np.nan).astype(float) ** 2
    if MARK not in table.attrs:  # one row for each report
        site = sites.groupby(list(sites), dropna=False).ngroup()
        means = (
            pd.DataFrame({"bias": weights[:, 0] * factor, "noise": noise * factor**2})
            .groupby(site)
            .mean()
        )
        weights, sites = weights[: len(means)], sites.groupby(site).first()
        weights[:, 0] = means["bias"]
        return SavedHabits(Habits(sites, weights, doubt[: len(means)], means["noise"].to_numpy()))
    weights[:, 1:], doubt = table["bias_cycle"].values, table["bias_covariance"].values
    habits = Habits(
        sites, weights * factor[:, None], doubt * factor[:, None, None] ** 2, noise * factor**2
    )
    shared = (
        table[f"error_{name}"].values for name in ("correlation_root", "persistence", "cycle")
    )
    return SavedHabits(habits, SharedErrors(sites, *shared))


def _open(source: BiasTable) -> xr.Dataset:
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


def _factors(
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
