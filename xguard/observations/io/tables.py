"""Tables in any shape: long ones, wide ones, and values that come apart from their stations."""

import re
from collections.abc import Hashable, Mapping

import pandas as pd
import xarray as xr

from xguard.arguments import listed, refuse
from xguard.grid.axes import NAMES, UNNAMED
from xguard.grid.units import conversion
from xguard.observations.io.dataframes import from_frame, has_time, split_header
from xguard.observations.io.roles import ID_NAMES, is_label_name

type Columns = Mapping[str, Hashable] | None
"""The column that plays each of some ROLES."""

ROLES = ("time", "lat", "lon", "station", "variable", "value", "units", "flag")
USUAL_NAMES = {
    "lat": NAMES["latitude"],
    "lon": NAMES["longitude"],
    "station": ID_NAMES,
    "variable": (
        *("variable", "parameter", "parameter_name", "parameter_code", "param", "element"),
        *("datatype", "quantity", "pollutant", "species", "observed_variable"),
    ),
    "value": ("value", "data_value", "observation_value", "sample_measurement", "result", "val"),
    "units": ("units", "unit", "units_of_measure", "uom"),
}


def require_roles(columns: Columns) -> Mapping[str, Hashable]:
    if not isinstance(columns, Mapping | None) or set(columns or ()) - set(ROLES):
        refuse(
            "columns", columns, f"a column for some of {listed(ROLES)}, as in {{'time': 'valid'}}"
        )
    return columns or {}


def with_roles(frame: pd.DataFrame, columns: Mapping[str, Hashable]) -> pd.DataFrame:
    """Name the `columns` after their roles, and move aside any others that have such a name."""
    frame, names = frame.reset_index(drop=not any(frame.index.names)), dict[Hashable, str]()
    for role, column in columns.items():
        own = [header for header in frame if column in (header, split_header(header)[0])]
        usual = {role, *USUAL_NAMES.get(role, NAMES.get(role, ()))} - {"t"}
        rivals = [header for header in frame if own and _key(header) in usual]
        names = {header: f"other_{header}" for header in rivals} | names
        for header in own:
            units = split_header(header)[1]
            names[header] = f"{role} [{units}]" if units else role
    return frame.rename(columns=names)


def _key(header: Hashable) -> str:
    return split_header(header)[0].lower().replace(" ", "_")


def _column(frame: pd.DataFrame, role: str) -> Hashable | None:
    return next((h for name in USUAL_NAMES[role] for h in frame if _key(h) == name), None)


def is_station_list(frame: pd.DataFrame) -> bool:
    placed = _column(frame, "lat") is not None or "x" in frame
    return placed and _column(frame, "station") is not None and not has_time(frame)


def with_stations(frame: pd.DataFrame, lists: list[pd.DataFrame]) -> pd.DataFrame:
    """Give each row the place of its station. A table may also have a column for each station."""
    if not lists or _column(frame, "lat") is not None:
        return frame
    stations = pd.concat(own.rename(columns={_column(own, "station"): "station"}) for own in lists)
    stations = stations.assign(station=_identifiers(stations["station"])).drop_duplicates()
    stations = stations.drop(
        columns=[name for name in stations if name in frame and name != "station"]
    )
    if len(twice := stations["station"][stations["station"].duplicated()]):
        raise ValueError(
            f"The list of stations has several rows for {listed(twice[:3])}. Keep one for each, or "
            "merge the right one into each row of the values."
        )
    known = set(stations["station"])
    if (station := _column(frame, "station")) is None:
        wide = {header: split_header(header) for header in frame}
        wide = {header: own for header, own in wide.items() if own[0] in known}
        frame = frame.melt(frame.columns.difference(wide, sort=False), wide, "station", UNNAMED)
        frame = frame.assign(
            units=frame["station"].map({header: own[1] for header, own in wide.items()}),
            station=frame["station"].map({header: own[0] for header, own in wide.items()}),
        )
    else:
        frame = frame.rename(columns={station: "station"})
    frame = frame.assign(station=_identifiers(frame["station"]))
    if not frame["station"].isin(known).any():
        raise ValueError(
            "No station of the values is in the list of stations, which has "
            f"{listed(sorted(known)[:3])}. Write them alike in both, with any leading zeros."
        )
    return frame.merge(stations, "left", "station")


def _identifiers(column: pd.Series) -> pd.Series:
    text = column.astype(str).str.strip()
    return text.str.removesuffix(".0") if column.dtype.kind == "f" else text


def as_datasets(frame: pd.DataFrame) -> list[xr.Dataset]:
    """Convert a table, to one Dataset for each quantity if it is a long one."""
    kind, value = _column(frame, "variable"), _column(frame, "value")
    if kind is None or frame.empty:
        return [from_frame(_with_units(frame))]
    if (value := value or _only_measurement(frame.drop(columns=kind))) is None:
        return [from_frame(_with_units(frame))]  # Rows that then clash are refused when used.
    datasets, (column, units) = [], split_header(value)
    others = [header for header in frame if _key(header).startswith(f"{_key(value)}_")]
    for name, rows in frame.groupby(_identifiers(frame[kind]), sort=False):
        names = {header: str(header).replace(column, name, 1) for header in others}
        rows = rows.drop(columns=kind).rename(columns=names | {value: "value"})
        ds = from_frame(
            _with_units(rows.rename(columns={"value": f"value [{units}]" if units else "value"}))
        )
        ds["value"].attrs |= {"long_table": (str(kind), column)} | frame.attrs.get(value, {})
        datasets.append(ds.rename(value=name))
    return datasets


def _only_measurement(frame: pd.DataFrame) -> Hashable | None:
    placing = {name for names in NAMES.values() for name in names} | {"x", "y"}
    numeric = (header for header in frame if frame[header].dtype.kind == "f")
    found = [h for h in numeric if _key(h) not in placing and not is_label_name(_key(h))]
    return found[0] if len(found) == 1 else None


def _with_units(frame: pd.DataFrame) -> pd.DataFrame:
    """Convert the values that a column of units describes to its commonest, and name those."""
    described: dict[Hashable, Hashable] = {}
    for header in frame:
        if stem := re.fullmatch(r"(.+)_units?", _key(header)):
            described.update((header, own) for own in frame if _key(own) == stem[1])
    if (general := _column(frame, "units")) is not None and frame[general].notna().any():
        described[general] = _column(frame, "value") or _only_measurement(
            frame.drop(columns=general)
        )
        if described[general] is None:
            raise ValueError(
                f"The column {general!r} does not say which values it describes. Name those, as "
                "in columns={'value': 'tas'}, or name it after them, as in 'tas_units'."
            )
    for header, value in described.items():
        name, stated = split_header(value)
        units = frame[header].astype(object).where(frame[header].notna(), stated)
        units = units.map({own: " ".join(str(own).split()) for own in units.dropna().unique()})
        if not len(counts := units[frame[value].notna()].value_counts()):
            continue
        pairs = {own: conversion(own, counts.index[0], f"Some of {name!r}") for own in counts.index}
        factor, offset = (
            units.map({k: v[i] for k, v in pairs.items()}).astype(float) for i in (0, 1)
        )
        values = frame[value] * factor.fillna(1) + offset.fillna(0)
        frame = frame.assign(**{str(value): values}).drop(columns=header)
        frame = frame.rename(columns={value: f"{name} [{counts.index[0]}]"})
    return frame
