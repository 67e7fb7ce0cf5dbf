"""The grid gets the checks that observations get."""

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from systems import stations, weather

import xguard
from xguard.grid.placeholders import require_no_marks, require_plausible_record


@pytest.fixture(scope="module")
def short(record):
    return record.isel(time=slice(-60, None))


def with_value(ds, value, where=(-1, 2, 3)):
    ds = ds.copy(deep=True)
    ds.air[where] = value
    return ds


@pytest.mark.parametrize("value", [-999, -9999.9, -99.9, 1e20, 9.999e20, -1e30, 32767, 0, 28500.5])
def test_a_value_that_is_no_measurement_is_refused_by_name(short, truth, model, value):
    spoilt, named = with_value(short, value), r"'air' is .*(mask|units)"
    for call in (
        lambda: with_value(short, value, (20, 2, 3)).guard.fit("gaussian"),
        lambda: spoilt.guard.forecast(1, model=model),
        lambda: spoilt.chunk().guard.forecast(1, model=model).compute(),
        lambda: spoilt.guard.assimilate(stations(short), time="2002-12-31", model=model),
    ):
        with pytest.raises(ValueError, match=named):
            call()
    assert spoilt.where(spoilt != np.float32(value)).guard.forecast(1, model=model).air.max() < 330


def test_marks_are_found_in_rain_a_reference_and_a_forcing(short, model):
    rain = (short.air - np.median(short.air)).clip(0).rename("pr").assign_attrs(units="mm")
    rain[5, 1, 1] = -99.9
    with pytest.raises(ValueError, match=r"'pr' is -99\.9"):
        rain.guard.fit("gaussian")
    forecast = short.isel(time=slice(-2)).guard.forecast(2, model=model)
    for reference in (spoilt := with_value(short, -999), spoilt.chunk()):
        with pytest.raises(ValueError, match="-999 in 1 place"):
            forecast.guard.verify(reference).compute()
    with pytest.raises(ValueError, match="'co2' is -999"):
        short.assign(co2=("time", [-999, *np.linspace(370, 380, 59)])).guard.fit(
            "gaussian", forcing="co2"
        )


@pytest.mark.parametrize("offset", [0, -273.15])
def test_a_frame_of_zeros_is_refused(short, offset):
    ds = short.assign(air=(short.air + offset + 5).assign_attrs(units="degC" if offset else "K"))
    with pytest.raises(ValueError, match="zero in every cell at 2002-11-12"):
        with_value(ds, 0, 10).guard.fit("gaussian")
    with pytest.raises(ValueError, match="zero in every cell"):
        with_value(ds, 0, -1).guard.forecast(1, model=ds.guard.fit("gaussian"))


@pytest.mark.parametrize(
    "wrong", [lambda air: air - 273.15, lambda air: 1.8 * air, lambda air: air / 100]
)
def test_other_units_are_refused_in_a_start_and_in_part_of_a_record(short, model, wrong):
    mislabelled = short.assign(air=short.air.copy(data=wrong(short.air)))
    with pytest.raises(ValueError, match="'units' attribute"):
        mislabelled.guard.forecast(1, model=model)
    with pytest.raises(ValueError, match="different units"):
        short.where(short.time.dt.month == 11, mislabelled).guard.fit("gaussian")


def test_bounds_vouch_for_a_real_extreme(short):
    model = with_value(short, 999).guard.fit("gaussian", bounds={"air": (0, 1000)})
    assert model.kind == "gaussian"


@given(st.integers(0, 10**6), st.floats(0, 0.99), st.floats(0.2, 3), st.integers(0, 2))
def test_heavy_tails_and_dry_spells_are_no_marks(seed, dry, width, digits):
    rng = np.random.default_rng(seed)
    values = rng.lognormal(0, width, (60, 20)).round(digits) * (rng.random((60, 20)) > dry)
    require_plausible_record(values, xr.DataArray(name="smoke"), str, dated=True)
    assert require_no_marks(values, "smoke", "") is values


@pytest.mark.parametrize(
    ("name", "attrs", "bounded"),
    [
        ("hus850", {}, True),
        ("x", {"units": "kg kg-1"}, True),
        ("x", {"long_name": "Specific humidity"}, True),
        ("x", {"long_name": "Specific humidity anomaly"}, False),
        ("u", {"units": "m s-1"}, False),
    ],
)
def test_what_cannot_be_negative_never_is(name, attrs, bounded):
    air = weather(100).air.drop_attrs(deep=False)
    anomaly = air - air.rolling(time=31, center=True, min_periods=1).mean()
    values = (anomaly - anomaly.min().item() - 0.1).rename(name).assign_attrs(attrs)
    assert (xguard.forecast(values, 20, members=200, seed=0).min() >= 0) == bounded
