"""Units and metadata, as CF defines them."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from systems import stations

import xguard
from xguard.grid.gridded import Gridded
from xguard.grid.units import conversion_between
from xguard.observations.ingest import ingest
from xguard.observations.io.argo import best_estimates

DIFFERENCE = {"units_metadata": "temperature: difference"}
SALINITY = {"standard_name": "sea_water_practical_salinity"}


def variable(units, name="x", **attrs):
    return xr.DataArray(0, name=name, attrs={"units": units, **attrs})


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        (variable("degC"), variable("K"), (1, 273.15)),
        (variable("degC", **DIFFERENCE), variable("K", **DIFFERENCE), (1, 0)),
        (variable("degF"), variable("K", **DIFFERENCE), (5 / 9, 0)),
        (variable("K", standard_name="air_temperature_anomaly"), variable("degC"), (1, 0)),
        (variable("psu"), variable("1"), (1, 0)),
        (variable("ppt"), variable("1", **SALINITY), (1, 0)),
        (variable("1", "so"), variable("0.001", "so"), (1, 0)),
        (variable("kg kg-1", "salt"), variable("PSU"), (1000, 0)),
        (variable("ppb"), variable("mol mol-1"), (1e-9, 0)),
        (variable("g/kg"), variable("kg kg**-1"), (1e-3, 0)),
        (
            variable("ppm", standard_name="mass_fraction_of_ozone_in_air"),
            variable("kg/kg"),
            (1e-6, 0),
        ),
        (variable("dBZ"), variable("dBZ"), (1, 0)),
        (variable("db"), variable("Pa"), (1e4, 0)),
    ],
)
def test_conversions(source, target, expected):
    assert conversion_between(source, target, "x") == pytest.approx(expected)


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        (variable("ppb"), variable("kg kg-1"), "mole fraction.*molar masses"),
        (variable("nmol/mol"), variable("ug kg-1"), "mole fraction"),
        (variable("kg kg-1"), variable("m3 m-3"), "mass fraction"),
        (
            variable("1", standard_name="mass_fraction_of_x"),
            variable("1", standard_name="mole_fraction_of_x"),
            "mass",
        ),
        (variable("dBZ"), variable("mm6 m-3"), "by a factor and an offset"),
        (variable("mW"), variable("dBm"), "by a factor and an offset"),
        (variable("s"), variable("Hz"), "by a factor and an offset"),
        (variable("dB"), variable("Pa"), "do not convert"),
        (
            variable("K", **DIFFERENCE),
            variable("K", units_metadata="temperature: on_scale"),
            "anomalies",
        ),
    ],
)
def test_what_does_not_convert_is_refused(source, target, message):
    with pytest.raises(ValueError, match=message):
        conversion_between(source, target, "x")


def test_differences_take_no_offset_through_any_call(truth):
    kelvin = (truth.air[-70:] - 270).assign_attrs(units="K", **DIFFERENCE)
    celsius, model = kelvin.assign_attrs(units="degC"), kelvin[:-3].guard.fit("gaussian")
    for call in (
        lambda ds: ds[:-3].guard.forecast(3, model=model, seed=0),
        lambda ds: kelvin[:-3].guard.forecast(3, model=model, seed=0).guard.verify(ds).air_rmse,
        lambda ds: kelvin[:-3].guard.assimilate(ds[-3:, ::2], model=model, error=1, seed=0),
    ):
        np.testing.assert_allclose(call(celsius), call(kelvin), atol=1e-4)


@pytest.mark.parametrize("time", ["TIME", "time_counter", "when"])
def test_cell_methods_may_use_the_files_own_name_for_time(record, truth, time):
    obs = stations(truth.sel(time="2003")).rename(time=time)
    obs.tas.attrs["cell_methods"] = f"{time}: maximum"
    for source in (obs, obs.rename(tas="air")):
        with pytest.raises(ValueError, match="match="):
            ingest(Gridded(record), source)
    grid = record.rename(time=time)
    grid["air"] = grid.air.assign_attrs(cell_methods=f"area: mean {time}: maximum")
    assert Gridded(grid).time_method("air") == "maximum"
    assert len(ingest(Gridded(grid), obs)) == obs.tas.size


@pytest.mark.parametrize("step", ["730.5h", "2629746s", "30D", "365D", "8766h"])
def test_an_even_step_near_a_month_keeps_its_own_labels(record, step):
    times = pd.date_range("1900-01-16", periods=33, freq=pd.Timedelta(step))
    ds = record.isel(time=slice(30)).assign_coords(time=times[:30])
    first = xguard.forecast(ds, 2, members=2)
    np.testing.assert_array_equal(first.time, times[30:32])
    np.testing.assert_array_equal(first.isel(time=[-1]).guard.forecast(1).time, times[32:])


@pytest.mark.parametrize("case", [str.upper, str.lower])
@pytest.mark.parametrize("mode", ["DATA_MODE", "PARAMETER_DATA_MODE"])
def test_argos_adjusted_values_replace_the_raw_ones(case, mode):
    values = {
        "TEMP": [1.0, 2, 3],
        "TEMP_ADJUSTED": [np.nan, 2.5, np.nan],
        "TEMP_ADJUSTED_QC": np.array(["", "1", "4"], object),
        mode: np.array(["R", "D", "D"], object),
    }
    ds = best_estimates(xr.Dataset({case(name): ("obs", own) for name, own in values.items()}))
    np.testing.assert_array_equal(ds[case("TEMP")], [1, 2.5, np.nan])


@pytest.mark.parametrize("ending", ["", "\n\n", "# end\n"])
def test_a_stations_number_stays_text(tmp_path, ending):
    rows = "station,time,lat,lon,tas\n00123,2014-01-13,40,-88,1\n1e3,2014-01-13,41,-88,1\n"
    (path := tmp_path / "obs.csv").write_text(rows + ending)
    assert xguard.read_observations(path).station.values.tolist() == ["00123", "1e3"]
