import dask
import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from systems import line, weather

from xguard import metrics

ALL = [metrics.mse, metrics.correlation, metrics.rmsd, metrics.high_correlation_time]


def turning(angles):
    """A wave and its shifted copies, whose correlation is cos(angle) and MSE 1 - cos(angle)."""
    x = 2 * np.pi * np.arange(16) / 16
    sample, truth = (line(np.sin(x + f * np.array(angles)[:, None])).u for f in (1, 0))
    return (field.assign_coords(time=0.2 * field.time) for field in (sample, truth))


@given(st.lists(st.floats(0, 3), min_size=1, max_size=6))
def test_exact_values(angles):
    sample, truth = turning(angles)
    np.testing.assert_allclose(
        metrics.correlation(3 * sample + 7, truth), np.cos(angles), atol=1e-9
    )
    np.testing.assert_allclose(metrics.mse(sample, truth), 1 - np.cos(angles), atol=1e-9)
    expected = np.sqrt(1 - np.cos(angles).mean())
    assert metrics.rmsd(sample, truth) == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize(
    ("angles", "frames"),
    [([0, 0.6, 0.7, 0, 0], 2), ([1, 0], 0), ([0, 0, 0], 3), ([0, np.nan, 0], 1)],
)
def test_high_correlation_time_ends_at_the_first_crossing(angles, frames):
    sample, truth = turning(angles)
    for ordered in (sample, sample[::-1]):
        assert metrics.high_correlation_time(ordered, truth) == pytest.approx(0.2 * frames)


@pytest.fixture(scope="module")
def pair():
    truth = xr.concat([weather(9, seed) for seed in range(3)], "trajectory")
    truth = truth.assign_coords(trajectory=[5, 6, 7]).where((truth.lat > 45) | (truth.lon > 255))
    noise = np.random.default_rng(0).standard_normal((2, 3, 5, 6, 8))
    sample = truth.isel(time=slice(3, 8)).expand_dims(realization=2).copy(deep=True)
    sample.air.values += noise * np.array([0.1, 9])[:, None, None, None, None]
    return sample, truth


def test_each_member_is_scored_over_the_domain_and_labelled(pair):
    sample, truth = pair
    expected = ((sample.air - truth.air) ** 2).mean(("lat", "lon"))
    found = metrics.mse(sample, truth).air
    xr.testing.assert_allclose(found, expected.astype(float), rtol=1e-4)
    assert found.attrs == {"units": "(K)2", "long_name": "mean squared error"}
    lasting = metrics.high_correlation_time(sample.air, truth.air)
    assert lasting.units == "hours"
    assert lasting.values.tolist() == [[120] * 3, [0] * 3]


@pytest.mark.parametrize("metric", ALL)
def test_the_layout_and_units_of_the_truth_do_not_matter(pair, metric):
    sample, truth = pair
    other = (truth.air.astype(float) - 273.15).assign_attrs(units="degC").rename("tas")
    other = other.assign_coords(lon=other.lon - 360).rename(lat="latitude")
    backwards = dict.fromkeys(("latitude", "trajectory", "time"), slice(None, None, -1))
    other = other.isel(backwards).transpose("lon", "time", "latitude", "trajectory")
    expected = metric(sample.air, truth.air)
    xr.testing.assert_allclose(metric(sample.air, other), expected)
    xr.testing.assert_allclose(metric(sample.air[:, 1], other), expected[:, 1])


@pytest.mark.parametrize("metric", ALL)
def test_lazy_in_lazy_out(pair, metric):
    sample, truth = pair
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("something was computed")):
        lazy = metric(sample.chunk(time=2, realization=1), truth.chunk(time=4))
    xr.testing.assert_allclose(lazy.compute(), metric(sample, truth))


def test_a_nan_in_a_member_cannot_hide(pair):
    sample, truth = pair[0].copy(deep=True), pair[1]
    sample.air[0, 0, 2, 0, 0] = np.nan
    assert metrics.rmsd(sample, truth).air.isnull().values.ravel().tolist() == [True] + [False] * 5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda ds: ds.isel(time=slice(6)), "no frame at 2001-01-07"),
        (lambda ds: ds.assign_coords(lon=ds.lon + 1), "values of 'lon' differ"),
        (lambda ds: ds.rename(air="tas"), "lacks 'air'"),
        (lambda ds: ds.isel(trajectory=[0, 1]), "lacks some labels of 'trajectory'"),
        (lambda ds: ds.convert_calendar("noleap"), "in one calendar"),
    ],
)
def test_a_truth_that_does_not_cover_the_sample_is_refused(pair, change, message):
    with pytest.raises(ValueError, match=message):
        metrics.mse(pair[0], change(pair[1]))
