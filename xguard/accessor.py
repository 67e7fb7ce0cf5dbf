"""The `.guard` accessor. Each method is the function of that name, with the data first."""

from collections.abc import Callable
from functools import partial, update_wrapper
from inspect import signature
from typing import Any

import xarray as xr
lazy from matplotlib.figure import Figure

lazy from xguard.api.assimilate import assimilate
lazy from xguard.api.at import at
lazy from xguard.api.cross_validate import cross_validate
lazy from xguard.api.fit import fit
lazy from xguard.api.forecast import forecast
lazy from xguard.api.learn_bias import learn_bias
lazy from xguard.api.verify import verify
lazy from xguard.diagnostics.statistics import stats
lazy from xguard.model import Model
lazy from xguard.plots.choice import plot


@xr.register_dataset_accessor("guard")
@xr.register_dataarray_accessor("guard")
class GuardAccessor:
    """Ensemble forecasts and analyses of this gridded record."""

    def __init__(self, data: xr.Dataset | xr.DataArray) -> None:
        self._data = data

    def _bound(self, function: Callable[..., Any]) -> Any:
        """`function` on this data, with its documentation, so that help() and hints work."""
        method: Any = partial(function, self._data)
        method.__signature__ = signature(method)
        return update_wrapper(method, function)

    @property
    def fit(self) -> Callable[..., Model]:
        return self._bound(fit)

    @property
    def forecast(self) -> Callable[..., Any]:
        return self._bound(forecast)

    @property
    def assimilate(self) -> Callable[..., Any]:
        return self._bound(assimilate)

    @property
    def at(self) -> Callable[..., Any]:
        return self._bound(at)

    @property
    def learn_bias(self) -> Callable[..., xr.Dataset]:
        return self._bound(learn_bias)

    @property
    def verify(self) -> Callable[..., xr.Dataset]:
        return self._bound(verify)

    @property
    def cross_validate(self) -> Callable[..., xr.Dataset]:
        return self._bound(cross_validate)

    @property
    def plot(self) -> Callable[..., Figure]:
        return self._bound(plot)

    @property
    def stats(self) -> Callable[..., xr.Dataset]:
        return self._bound(stats)
