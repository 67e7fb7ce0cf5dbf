"""Which stored values are no measurements: codes, values out of range, and flagged ones."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr

from xguard.grid.flags import flags_of, holds_codes, usable_under

RANGES = ("valid_range", "valid_min", "valid_max")
ROUNDING = 1e-3  # A field may pass its valid range by this share of its own size.


def valid_limits(variable: xr.Variable) -> tuple[float, float]:
    """Return the valid range, unpacked, with infinities where there is none."""
    attrs, limits = variable.attrs, [-np.inf, np.inf]
    given = attrs.get("valid_range", [attrs.get("valid_min"), attrs.get("valid_max")])
    if "east" in str(attrs.get("units")).lower() or np.size(given) != 2:
        return -np.inf, np.inf  # A longitude in the other convention is still a longitude.
    for side, limit in enumerate(given):
        if (kind := np.asarray(limit).dtype.kind) in "fiu":
            turned = kind in "iu" and variable.encoding.get("scale_factor", 1) < 0
            limits[side ^ turned] = (
                _unpacked(variable, float(limit)) if kind in "iu" else float(limit)
            )
    return limits[0], limits[1]


def _unpacked(variable: xr.Variable, stored: Any) -> Any:
    encoding = variable.encoding
    return stored * encoding.get("scale_factor", 1) + encoding.get("add_offset", 0)


@dataclass(frozen=True)
class Invalid:
    """The values of a variable that lie beyond `limits`, or within `slack` of one of `codes`."""

    limits: tuple[float, float]
    codes: tuple[float, ...]
    slack: float

    @classmethod
    def of(cls, variable: xr.Variable, sample: np.ndarray, rounding: float = 0.0) -> Invalid:
        """Read the attributes. A `sample` of the values shows whether they still hold."""
        codes = np.ravel(variable.attrs["flag_values"]) if holds_codes(variable) else np.empty(0)
        unpacked = _unpacked(variable, codes.astype(float)) if codes.dtype.kind in "fiu" else []
        slack = abs(variable.encoding.get("scale_factor", 1e-6)) / 2
        coded = cls((-np.inf, np.inf), tuple(unpacked), slack)
        values, (low, high) = sample[np.isfinite(sample) & ~coded(sample)], valid_limits(variable)
        margin = rounding * np.abs(values).mean() if rounding and values.size else 0
        limits = low - 1e-6 * abs(low) - margin, high + 1e-6 * abs(high) + margin
        # A range that most values break is stale, as after a change of units.
        stale = 2 * ((values < limits[0]) | (values > limits[1])).sum() > values.size
        return coded if stale else cls(limits, coded.codes, slack)

    def __call__(self, values: Any) -> Any:
        invalid = (values < self.limits[0]) | (values > self.limits[1])
        for code in self.codes:
            invalid = invalid | (abs(values - code) < self.slack)
        return invalid


def may_be_invalid(variable: xr.Variable) -> bool:
    return bool(set(RANGES) & set(variable.attrs)) or holds_codes(variable)


class Cleaner:
    """Reads parts of the field `name`, with NaN for what is no measurement. It stays lazy."""

    def __init__(self, ds: xr.Dataset, name: Hashable, time_dim: Hashable) -> None:
        self.field = ds.variables[name]
        self.flags = {flag: ds.variables[flag] for flag in flags_of(ds, [name])}
        self.time_dim = time_dim

    def __call__(self, chosen: Mapping[Hashable, Any]) -> xr.Variable:
        def part(variable: xr.Variable) -> xr.Variable:
            own = variable.isel(chosen, missing_dims="ignore")
            return own if own.chunks else own.compute()

        field = part(self.field)
        if may_be_invalid(self.field):
            field = field.where(~self.invalid(field))
        for name, flag in self.flags.items():
            field = field.where(usable_under(name, flag.attrs, part(flag)))
        return field

    @cached_property
    def invalid(self) -> Invalid:
        first = self.field.isel({self.time_dim: slice(1)}, missing_dims="ignore")
        return Invalid.of(self.field, first.values, ROUNDING)
