"""How the same data are stored does not change the analysis."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from systems import stations

WEEK = slice("2003-01-01", "2003-01-05")
UNITS = {"K": (1, 0), "degC": (1, -273.15), "degF": (1.8, -459.67), "mK": (1000, 0)}
CF = {"featureType": "timeSeries"}


@pytest.fixture(scope="module")
def case(truth, record, model):
    """Biased stations with holes, a duplicate-free overlap, and one gross error."""
    rng = np.random.default_rng(0)
    obs = stations(truth, count=9, bias=rng.normal(0, 2, 9)).sel(time=slice("2002-10", WEEK.stop))
    obs["tas"] = (obs.tas.where(rng.random(obs.tas.shape) > 0.1) + 273.15).assign_attrs(units="K")
    obs.tas[2, -2] = 320
    ds = record.sel(time=slice("2002-09", None))
    return ds, obs, analysis(ds, obs, model)


def analysis(ds, obs, model, **options):
    options |= {"time": WEEK, "members": 8, "seed": 0, "match": {"air": "tas"}}
    result = ds.guard.assimilate(obs, model=model, **options).air
    factor, offset = UNITS[result.units]
    result = result.assign_coords(lon=result.lon % 360).sortby(["lat", "lon"])
    return (result.transpose("realization", "time", "lat", "lon").values - offset) / factor


def in_units(ds, name, units):
    factor, offset = UNITS[units]
    return ds.assign({name: (factor * ds[name].astype(float) + offset).assign_attrs(units=units)})


def long_form(obs):
    return obs.stack(obs=["station", "time"]).dropna("obs").reset_index("obs")


def points(obs, rng, folder):
    flat = long_form(obs)
    return flat.isel(obs=rng.permutation(flat.sizes["obs"]))


def ragged(obs, flat):
    return xr.Dataset(
        {
            "tas": flat.tas.variable,
            "name": ("instance", obs.station.values, {"cf_role": "timeseries_id"}),
        },
        {"time": flat.time.variable, **{c: ("instance", obs[c].values) for c in ("lat", "lon")}},
        CF,
    )


def contiguous(obs, rng, folder):
    sizes = "instance", obs.tas.count("time").values, {"sample_dimension": "obs"}
    return ragged(obs, long_form(obs)).assign(row_size=sizes)


def indexed(obs, rng, folder):
    flat = points(obs, rng, folder)
    index = obs.indexes["station"].get_indexer(flat.station.values)
    return ragged(obs, flat).assign(owner=("obs", index, {"instance_dimension": "instance"}))


def padded(obs, rng, folder):
    order = obs.tas.isnull().argsort(axis=1, kind="stable").variable.to_base_variable()
    order = xr.Variable(("station", "slot"), order.values)
    packed = obs.isel(time=order, station=xr.Variable("station", np.arange(len(order))))
    return packed.assign_coords(time=packed.time.where(packed.tas.notnull()).variable)


def netcdf(obs, rng, folder):
    contiguous(obs, rng, folder).to_netcdf(folder / "obs.nc")
    return folder / "obs.nc"


def frame(obs, rng, folder):
    table = (
        points(obs, rng, folder).to_dataframe().rename(columns={"tas": f"tas ({obs.tas.units})"})
    )
    return pd.concat([table, table[:20]])


def csv(obs, rng, folder):
    frame(obs, rng, folder).to_csv(folder / "obs.csv", index=False)
    return folder / "obs.csv"


LAYOUTS = [
    lambda obs, rng, folder: obs.transpose("time", "station").chunk(time=7),
    lambda obs, rng, folder: [obs.isel(station=i) for i in range(obs.sizes["station"])],
    lambda obs, rng, folder: [obs.isel(time=slice(50, None)), obs.isel(time=slice(60))],
    *(points, contiguous, indexed, padded, netcdf, frame, csv),
]


@pytest.mark.parametrize("layout", range(len(LAYOUTS)))
@settings(max_examples=3)
@given(st.sampled_from(list(UNITS)), st.sampled_from([0, 360, 720]), st.integers(0, 999))
def test_any_storage_of_the_stations(case, model, tmp_path_factory, layout, units, shift, seed):
    (ds, obs, expected), rng = case, np.random.default_rng(seed)
    obs = in_units(obs, "tas", units).assign_coords(lon=obs.lon + shift % 720)
    obs = obs.isel(station=rng.permutation(9), time=slice(None, None, -1 if shift else 1))
    stored = LAYOUTS[layout](obs, rng, tmp_path_factory.mktemp("obs"))
    np.testing.assert_allclose(analysis(ds, stored, model), expected, atol=5e-3)


@given(
    st.sampled_from(list(UNITS)),
    st.sampled_from([0, -360, 360]),
    st.permutations(["time", "lat", "lon"]),
    st.sets(st.sampled_from(["time", "lat", "lon"])),
    st.sampled_from([None, "standard", "proleptic_gregorian", "noleap"]),
    st.sampled_from([None, "standard", "noleap"]),
    st.sampled_from([None, {"time": 2}, {"lat": 4, "time": 50}]),
)
def test_any_storage_of_the_grid(case, model, units, shift, dims, reversed_, own, theirs, chunks):
    ds, obs, expected = case
    ds = in_units(ds, "air", units).assign_coords(lon=ds.lon.copy(data=ds.lon + shift))
    ds = ds.convert_calendar(own, use_cftime=True) if own else ds
    obs = obs.convert_calendar(theirs, use_cftime=True) if theirs else obs
    ds = ds.transpose(*dims).isel(dict.fromkeys(reversed_, slice(None, None, -1)))
    ds = ds.chunk(chunks) if chunks else ds
    # A year without leap days is shorter, so its seasons fall a few hours differently.
    tolerance = 0.05 if own == "noleap" else 5e-3
    np.testing.assert_allclose(analysis(ds, obs, model), expected, atol=tolerance)
