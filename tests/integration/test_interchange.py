"""Results as other tools take them."""

import numpy as np
import pytest
import scores.probability
import xarray as xr
import xclim.ensembles
import xskillscore
from compliance_checker.base import BaseCheck
from compliance_checker.suite import CheckSuite
from systems import stations

KINDS = ["forecast", "analysis", "hindcasts", "statistics", "scores", "places", "kriged"]


@pytest.fixture(scope="module")
def clean(truth):
    """A record that passes, but for its global attributes."""
    ds = truth.copy(deep=True)
    for name, standard in {"lat": "latitude", "lon": "longitude", "time": "time"}.items():
        ds[name].attrs["standard_name"] = standard
    days = ds.time.values[:, None] + np.array([0, 1], "m8[D]")
    ds.time.attrs["bounds"] = "time_bounds"
    return ds.assign_coords(time_bounds=(("time", "bounds"), days))


@pytest.fixture(scope="module")
def results(clean, model):
    record, options = clean.sel(time=slice("2002")), {"model": model, "members": 8, "seed": 0}
    forecast = record.guard.forecast(3, **options)
    return {
        "forecast": forecast,
        "analysis": record.guard.assimilate(stations(clean.isel(time=slice(-31, -28))), **options),
        "hindcasts": clean.guard.forecast(3, start=clean.time[735:745:5], **options),
        "places": forecast.guard.at(
            {"station": ["a", "b"], "lat": clean.lat[1:3], "lon": clean.lon[1:3]}
        ),
        "kriged": clean[["lat", "lon"]].guard.assimilate(
            stations(clean.isel(time=slice(9))), seed=0
        ),
        "statistics": forecast.guard.stats(thresholds=270),
        "scores": forecast.guard.verify(clean, by="lead", thresholds=270),
    }


@pytest.mark.filterwarnings("ignore:The ioos_sos checker")
@pytest.mark.parametrize("version", ["cf:1.7", "cf:1.11"])
@pytest.mark.parametrize("kind", KINDS)
def test_files_follow_cf(results, kind, version, tmp_path):
    results[kind].to_netcdf(tmp_path / "result.nc")
    suite = CheckSuite()
    suite.load_all_available_checkers()
    with suite.load_dataset(str(tmp_path / "result.nc")) as file:
        assert {"Conventions", "title", "history"} <= set(file.ncattrs())
        groups, crashes = suite.run_all(file, [version])[version]
    assert not crashes
    errors = (g for g in groups if g.weight == BaseCheck.HIGH and g.value[0] < g.value[1])
    assert [(error.name, error.msgs) for error in errors] == []


@pytest.mark.parametrize("kind", KINDS)
def test_round_trips(results, kind, tmp_path):
    results[kind].to_netcdf(tmp_path / "result.nc")
    results[kind].to_zarr(tmp_path / "result.zarr", consolidated=False)
    opened = xr.open_zarr(tmp_path / "result.zarr", consolidated=False)
    for back in (xr.load_dataset(tmp_path / "result.nc"), opened):
        xr.testing.assert_identical(back, results[kind])


def test_other_libraries_agree(results, clean):
    members = results["forecast"].air
    truth, statistics = clean.air.sel(time=members.time), results["statistics"]
    theirs = xskillscore.crps_ensemble(truth, members, member_dim="realization")
    assert scores.probability.crps_for_ensemble(members, truth, "realization") == pytest.approx(
        theirs.item(), rel=1e-4
    )
    summary = xclim.ensembles.ensemble_mean_std_max_min(results["forecast"])
    np.testing.assert_allclose(summary.air_mean, statistics.air_mean, rtol=1e-6)
    percentiles = xclim.ensembles.ensemble_percentiles(results["forecast"], values=[5])
    np.testing.assert_allclose(percentiles.air_p05, statistics.air_quantile[0], rtol=1e-5)
