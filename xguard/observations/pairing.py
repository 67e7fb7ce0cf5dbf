"""Which observed variable measures which variable of the grid, and how its units convert."""

import re
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import xarray as xr

from xguard.arguments import listed
from xguard.grid.axes import UNNAMED, time_method
from xguard.grid.gridded import Gridded
from xguard.grid.units import as_water, conversion_between
from xguard.grid.variables import RAIN_STANDARD_NAME, is_rain

EXTREMES = ("minimum", "maximum")
# The standard names of a vector's components have these words.
ALONG_THE_GRID = re.compile(r"(^|_)[xy]_(wind|velocity)|^grid_(east|north)ward")
GEOGRAPHIC = re.compile(r"^(surface_)?(east|north)ward")

Offered = Mapping[Hashable, xr.DataArray]
"""The measurements of one source, by name."""


def pair_all(
    gridded: Gridded,
    sources: Sequence[Offered],
    match: Mapping[Hashable, Hashable],
    derived: Collection[Hashable],
) -> list[dict[Hashable, Hashable]]:
    """Find, for each source, the observed name of each grid variable that it measures.

    The `derived` variables have operators of their own, and pair with none.
    """
    offered = [name for source in sources for name in source]
    match = {variable: _in_long_table(sources, variable, name) for variable, name in match.items()}
    for variable, name in match.items():
        if variable not in gridded.variables or name not in offered:
            raise ValueError(
                f"match= pairs {variable!r} with {name!r}, but the grid has "
                f"{listed(gridded.variables)} and the observations have the numbers "
                f"{listed(offered)}. Write it as {{grid variable: observed variable}}."
            )
    plain = [{n: values for n, values in source.items() if n not in derived} for source in sources]
    pairs = [_pair(gridded, source, match) for source in plain]
    for source, found in zip(sources, pairs, strict=True):
        if not found and not set(derived) & set(source):
            variable = gridded.variables[0]
            alike = [n for n in source if source[n].attrs.get("units") == gridded.units(variable)]
            raise ValueError(
                f"None of the observed variables ({listed(source)}) has the name or standard_name "
                f"of a grid variable ({listed(gridded.variables)}). Pair them yourself, as in "
                f"match={{{variable!r}: {next(iter(alike or source))!r}}}, or give a function of "
                "them in operators=. If there is a column for each station, pass a list of their "
                "places too, as in [values, stations]."
            )
    return pairs


def _in_long_table(sources: Sequence[Offered], variable: Hashable, name: Hashable) -> Hashable:
    """Find the quantity that is meant, if `name` is the one column of a long table's values."""
    marks = {n: own.attrs.get("long_table", ()) for source in sources for n, own in source.items()}
    kinds = [n for n, mark in marks.items() if mark and mark[1] == name and name not in marks]
    meant = [n for n in kinds if str(n).lower() == str(variable).lower()] or kinds
    if len(meant) > 1:
        raise ValueError(
            f"The column {name!r} holds {listed(kinds)}, by the column {marks[kinds[0]][0]!r}. "
            f"Choose one, as in match={{{variable!r}: {kinds[0]!r}}}."
        )
    return meant[0] if meant else name


def _standard_name(variable: xr.DataArray) -> str | None:
    name = str(variable.attrs.get("standard_name", "")).strip()
    return None if name.lower() in ("", "unknown", "none") else name


def _require_one_quantity(
    gridded: Gridded, own: xr.DataArray, other: xr.DataArray, *, chosen: bool
) -> None:
    """Refuse a pair whose standard names conflict. Unless it was `chosen`, any conflict counts."""
    names = _standard_name(own), _standard_name(other)
    along = ALONG_THE_GRID.search(names[0] or "") or own.attrs.get("GRIB_uvRelativeToGrid") == 1
    if (
        along
        and gridded.grid.curvilinear
        and GEOGRAPHIC.search(names[1] or "")
        and not other.attrs.get("GRIB_uvRelativeToGrid")
    ):
        raise ValueError(
            f"The grid's {own.name!r} is relative to its axes, and the observed {other.name!r} is "
            f"{names[1]}. Rotate one of the two, and set its standard_name to match."
        )
    vectors = all(
        name and (ALONG_THE_GRID.search(name) or GEOGRAPHIC.search(name)) for name in names
    )
    rain = all(RAIN_STANDARD_NAME.fullmatch(name or "") for name in names)
    if all(names) and names[0] != names[1] and not (chosen or rain or vectors):
        raise ValueError(
            f"The grid's {own.name!r} has the standard_name {names[0]}, and the observed "
            f"{other.name!r} has {names[1]}. If they are alike, give "
            f"match={{{own.name!r}: {other.name!r}}}."
        )


def _pair(
    gridded: Gridded, source: Offered, match: Mapping[Hashable, Hashable]
) -> dict[Hashable, Hashable]:
    names = list(source)
    if len(names) == len(gridded.variables) == 1 and UNNAMED in (*names, *gridded.variables):
        return {gridded.variables[0]: names[0]}
    pairs = {variable: name for variable, name in match.items() if name in names}
    pairs |= {v: v for v in gridded.variables if v not in pairs and v in names}

    free = [name for name in names if name not in pairs.values()]
    for variable in (v for v in gridded.variables if v not in pairs):
        own = gridded.field(variable)
        candidates = [name for name in free if str(name).lower() == str(variable).lower()]
        candidates = candidates or [name for name in free if _same_quantity(own, source[name])]
        exact = [n for n in candidates if time_method(source[n].attrs) == time_method(own.attrs)]
        if len(candidates := exact or candidates) > 1:
            raise ValueError(
                f"{listed(candidates)} could each measure {variable!r}. Choose one, as in "
                f"match={{{variable!r}: {candidates[0]!r}}}."
            )
        if candidates and candidates[0] in pairs.values():
            raise ValueError(
                f"{candidates[0]!r} could measure several of {listed(gridded.variables)}. Choose "
                f"one, as in match={{{variable!r}: {candidates[0]!r}}}."
            )
        if candidates:
            pairs[variable] = candidates[0]
    for variable, name in pairs.items():
        _require_one_quantity(
            gridded, gridded.field(variable), source[name], chosen=variable in match
        )
        methods = [time_method(v.attrs) for v in (source[name], gridded.field(variable))]
        if (
            variable not in match
            and all(methods)
            and len(set(methods)) > 1
            and {*methods} & {*EXTREMES}
        ):
            raise ValueError(
                f"By their cell_methods, the observed {name!r} is a {methods[0]} over time and the "
                f"grid's {variable!r} a {methods[1]}. If they are alike, give "
                f"match={{{variable!r}: {name!r}}}."
            )
    return pairs


def _same_quantity(grid: xr.DataArray, observed: xr.DataArray) -> bool:
    names = [_standard_name(variable) for variable in (grid, observed)]
    rain = is_rain(grid) and all(RAIN_STANDARD_NAME.fullmatch(str(name)) for name in names)
    if names[0] is None or not (rain or names[0] == names[1]):
        return False
    wanted, given = time_method(grid.attrs), time_method(observed.attrs)
    # Instants average to a mean, and an unlabelled field may be either; neither is an extreme.
    return wanted == given or not {wanted, given} & {*EXTREMES, *["sum"] * (not rain)}


@dataclass(frozen=True)
class Amount:
    """The `factor` and `offset` from observed to grid values, and whether either sums over time."""

    factor: float
    offset: float
    observed_sum: bool = False
    grid_sum: bool = False

    @classmethod
    def between(cls, observed: xr.DataArray, grid: xr.DataArray) -> Amount:
        own, wanted = observed.attrs.get("units") or None, grid.attrs.get("units")
        source, target = as_water(own or wanted), as_water(wanted)
        if source and target and (is_rain(observed) or is_rain(grid)):
            return cls(source[0] / target[0], 0.0, not source[1], not target[1])
        sums = time_method(grid.attrs) == "sum"
        return cls(
            *conversion_between(observed, grid, f"The observed {observed.name!r}"), sums, sums
        )

    def factors(self, observed_length: np.ndarray, step_length: np.ndarray) -> np.ndarray | float:
        """Scale a sum as if its rate held for a whole step. One of unknown length is a step's."""
        if not (self.observed_sum or self.grid_sum):
            return self.factor
        length = np.where(observed_length > 0, observed_length, step_length)
        return self.factor * step_length**self.grid_sum / length**self.observed_sum
