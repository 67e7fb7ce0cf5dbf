import numpy as np
import pandas as pd
import pytest
import xarray as xr

import xguard  # noqa: F401
from xguard.grid.thresholds import in_units_of


def field(name, units):
    times = pd.date_range("2020-01-01", periods=3, freq="6h")
    return xr.DataArray(np.zeros(3), {"time": times}, name=name, attrs={"units": units})


@pytest.mark.parametrize(
    ("name", "units", "written", "value"),
    [
        ("tas", "K", "0 degC", 273.15),
        ("tas", "degC", "−40°F", -40),
        ("tas", "K", "280", 280),
        ("pr", "kg m-2 s-1", "8.64 mm/day", 1e-4),
        ("tp", "m", "10 mm/day", 0.0025),
        ("pr", "mm/h", "6 mm", 1),
        ("psl", "Pa", "1e3 mb", 1e5),
    ],
)
def test_thresholds_take_units(name, units, written, value):
    assert in_units_of(field(name, units), written) == pytest.approx(value)


@pytest.mark.parametrize("written", ["warm", "1,5 K", "10 mm/day"])
def test_a_threshold_that_does_not_fit_is_refused(written):
    with pytest.raises(ValueError, match="threshold"):
        in_units_of(field("tas", "K"), written)


def test_a_calibrated_ensemble_is_reliable_and_is_drawn():
    rng = np.random.default_rng(0)
    values = 273.15 + rng.normal(size=(50, 200)) + rng.normal(size=(41, 50, 200))
    coords = {"realization": range(41), "time": range(50), "x": range(200)}
    tas = xr.DataArray(values, coords, name="tas", attrs={"units": "K"})
    ensemble, truth = tas[1:], tas.isel(realization=0, drop=True)
    scores = ensemble.guard.verify(truth, thresholds="0 degC")
    np.testing.assert_allclose(scores.tas_reliability.squeeze(), scores.probability, atol=0.07)
    assert float(scores.tas_sharpness.sum()) == pytest.approx(1)
    drawn = scores.guard.plot("reliability").axes[0].lines[1].get_ydata()
    np.testing.assert_allclose(drawn, scores.tas_reliability.squeeze())

    chance = ensemble.guard.stats(thresholds="0 degC").tas_exceedance.squeeze()
    picture = ensemble.guard.plot(threshold="32 degF").axes[0].collections[0].get_array()
    np.testing.assert_allclose(picture, chance.T)
    picture = ensemble.guard.plot("increments", reference=truth).axes[0].collections[0].get_array()
    np.testing.assert_allclose(picture, (ensemble.mean("realization") - truth).T, atol=1e-9)
