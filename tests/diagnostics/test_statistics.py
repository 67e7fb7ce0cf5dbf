import dask
import numpy as np
import pytest
import xarray as xr


@pytest.fixture
def ensemble():
    values = np.array([[1, 5, 0], [2, 5, np.nan], [3, 5, 0], [6, 5, 0]], np.float32)
    attrs = {"units": "degC", "standard_name": "air_temperature", "cell_methods": "time: mean"}
    return xr.Dataset({"air": (("realization", "x"), values, attrs)})


def test_values(ensemble):
    result = ensemble.guard.stats(quantiles=[0.5, 1], thresholds=[2, 5])
    np.testing.assert_allclose(result.air_mean, [3, 5, np.nan])
    np.testing.assert_allclose(result.air_spread, [np.sqrt(14 / 3), 0, np.nan])
    np.testing.assert_allclose(result.air_quantile, [[2.5, 5, np.nan], [6, 5, np.nan]])
    np.testing.assert_allclose(result.air_exceedance, [[0.5, 1, np.nan], [0.25, 0, np.nan]])
    assert {v.dtype for v in result.values()} == {np.dtype("float32")}


def test_metadata_survives_netcdf(ensemble, tmp_path):
    ensemble.guard.stats(thresholds=0).to_netcdf(tmp_path / "stats.nc")
    result = xr.load_dataset(tmp_path / "stats.nc")
    assert result.air_mean.cell_methods == "time: mean realization: mean"
    assert result.air_spread.cell_methods == "time: mean realization: standard_deviation"
    assert result.air_spread.units_metadata == "temperature: difference"
    assert result.air_quantile.cell_methods.startswith("time: mean realization: point (")
    assert result.air_exceedance.cell_methods.startswith("time: mean realization: mean (")
    assert (result.air_exceedance.units, result.air_threshold.units) == ("1", "degC")
    assert "standard_name" not in result.air_exceedance.attrs


def test_a_lazy_ensemble_stays_lazy(ensemble):
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("computed")):
        lazy = ensemble.chunk(realization=1).guard.stats(thresholds=2)
    xr.testing.assert_allclose(lazy.compute(), ensemble.guard.stats(thresholds=2))
    assert set(ensemble.air.guard.stats()) == {"air_mean", "air_spread", "air_quantile"}


def test_refusals(ensemble):
    with pytest.raises(ValueError, match="at least two members"):
        ensemble.isel(realization=0).guard.stats()
    with pytest.raises(ValueError, match="fractions from 0 to 1"):
        ensemble.guard.stats(quantiles=[5, 95])
    with pytest.raises(ValueError, match="does not say which"):
        ensemble.assign(wind=ensemble.air).guard.stats(thresholds=3)
