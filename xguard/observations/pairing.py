"""Which observed variable measures which variable of the grid."""

from collections.abc import Collection, Hashable, Mapping

import xarray as xr

from xguard.labels.axes import UNNAMED, listed, time_method
from xguard.labels.gridded import Gridded
from xguard.observations.reading import measured

EXTREMES_AND_SUMS = ("minimum", "maximum", "sum")


def pair_all(
    gridded: Gridded,
    sources: list[xr.Dataset],
    match: Mapping[Hashable, Hashable],
    derived: Collection[Hashable],
) -> list[dict[Hashable, Hashable]]:
    """For each source, the observed name of each grid variable that it measures.

    The `derived` variables have operators of their own, and pair with none.
    """
    offered = [name for source in sources for name in measured(source)]
    for variable, name in match.items():
        if variable not in gridded.variables or name not in offered:
            raise ValueError(
                f"match= pairs {variable!r} with {name!r}, but the grid has "
                f"{listed(gridded.variables)} and the observations have {listed(offered)}. Write "
                "it as {grid variable: observed variable}."
            )
    pairs = [
        _pair(gridded, source.drop_vars(derived, errors="ignore"), match) for source in sources
    ]
    for source, found in zip(sources, pairs, strict=True):
        if not found and not set(derived) & set(measured(source)):
            variable, names = gridded.variables[0], measured(source)
            units = gridded.units(variable)
            alike = [n for n in names if source[n].attrs.get("units") == units] + names + ["..."]
            raise ValueError(
                f"None of the observed variables ({listed(names)}) has the name or standard_name "
                f"of a grid variable ({listed(gridded.variables)}). Pair them yourself, as in "
                f"match={{{variable!r}: {alike[0]!r}}}, or give a function of them in operators=."
            )
    return pairs


def _pair(
    gridded: Gridded, source: xr.Dataset, match: Mapping[Hashable, Hashable]
) -> dict[Hashable, Hashable]:
    names = measured(source)
    if len(names) == len(gridded.variables) == 1 and UNNAMED in (*names, *gridded.variables):
        return {gridded.variables[0]: names[0]}
    pairs = {variable: name for variable, name in match.items() if name in names}
    pairs |= {v: v for v in gridded.variables if v not in pairs and v in names}

    free = [name for name in names if name not in pairs.values()]
    for variable in (v for v in gridded.variables if v not in pairs):
        attrs = gridded.ds[variable].attrs
        candidates = [name for name in free if _same_quantity(attrs, source[name].attrs)]
        exact = [n for n in candidates if time_method(source[n].attrs) == time_method(attrs)]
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
    return pairs


def _same_quantity(grid: dict, observed: dict) -> bool:
    if "standard_name" not in grid or grid["standard_name"] != observed.get("standard_name"):
        return False
    wanted, given = time_method(grid), time_method(observed)
    # Instants average to a mean, and an unlabelled field may be either; neither is an extreme.
    return wanted == given or not {wanted, given} & set(EXTREMES_AND_SUMS)


def error_variable(source: xr.Dataset, name: Hashable) -> Hashable | None:
    """The source's own standard error of `name`."""
    for other in str(source[name].attrs.get("ancillary_variables", "")).split():
        standard_name = source[other].attrs.get("standard_name", "") if other in source else ""
        if standard_name.endswith(" standard_error"):
            return other
    return f"{name}_error" if f"{name}_error" in source else None
