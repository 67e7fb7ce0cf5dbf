"""Apply a source's quality flags, as their meanings or the user's choice say."""

from collections.abc import Collection, Hashable, Mapping

import numpy as np
import pandas as pd
import xarray as xr

from xguard.arguments import listed
from xguard.grid.flags import GoodFlags, acceptance, as_text
from xguard.observations.io.roles import flag_variables


def passes(ds: xr.Dataset, name: Hashable, good: GoodFlags) -> xr.Variable:
    """Return whether all flags accept each value of `name`. A flag that is blank does."""
    accepted = xr.Variable((), True)
    for flag in flag_variables(ds, name):
        chosen = good.get(flag, good.get(name)) if isinstance(good, Mapping) else good
        if isinstance(chosen, str) and chosen == "all":
            continue
        variable = ds.variables[flag]
        codes, unique = pd.factorize(variable.values.ravel())
        codes = codes.reshape(variable.shape)
        present = ds.variables[name].notnull()
        in_use = present.any([dim for dim in present.dims if dim not in variable.dims])
        kinds = len(np.unique(codes[in_use.set_dims(variable.sizes).values]))
        accepts_value = acceptance(
            [as_text(value) for value in unique], flag, variable.attrs, chosen, kinds
        )
        accepted = accepted & xr.Variable(variable.dims, np.array([*accepts_value, True])[codes])
    return accepted


def require_flags(parts: list[xr.Dataset], good: GoodFlags) -> None:
    """Refuse a choice of flags that applies to nothing, since it would let bad values in."""
    lists = good.values() if isinstance(good, Mapping) else [] if good is None else [good]
    if not all(isinstance(f, Collection) and (not isinstance(f, str) or f == "all") for f in lists):
        raise ValueError(f"good_flags={good!r}: give a list such as [1, 2], or 'all'.")
    flags = {name: flag_variables(part, name) for part in parts for name in part.data_vars}
    known = {n for name, own in flags.items() if own for n in (name, *own)}
    if isinstance(good, Mapping) and (stray := set(good) - known):
        raise ValueError(
            f"good_flags= names {listed(stray)}, but the flags and their variables are "
            f"{listed(sorted(known, key=str))}. Use those."
        )
    if parts and lists and not known:
        raise ValueError(
            "good_flags= is given, but the observations have no flags. Name each like 'tas_qc', or "
            "list it in its variable's attribute 'ancillary_variables'."
        )
