"""Bad input gives an error that names what was found and what to do."""

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from systems import stations

import xguard

GRIDS = {
    r"No time axis.*expand_dims": lambda ds: ds.isel(time=0),
    r"No time axis among.*'row'.*rename": lambda ds: ds.drop_vars("time").rename(time="row"),
    r"too short.*10 of its 10 frames.*at least 16": lambda ds: ds.isel(time=slice(10)),
    r"too short.*one frame": lambda ds: ds.isel(time=[0]),
    r"time axis is empty": lambda ds: ds.isel(time=slice(0)),
    r"repeated labels.*drop_duplicates": lambda ds: ds.isel(time=[0, *range(50)]),
    r"not evenly spaced.*Resample": lambda ds: ds.assign_coords(
        time=ds.time + np.timedelta64(7, "h") * (ds.time.dt.day == 9)
    ),
    r"'run', 'lat', 'lon'.*Name levels 'level'": lambda ds: ds.expand_dims(run=[1, 2]),
    r"one or two space dimensions": lambda ds: ds.isel(lat=0, lon=0),
    r"Nothing in the record changes": lambda ds: ds * 0,
    r"no value.*all NaN": lambda ds: ds.where(False),
    r"'lon' holds one place twice": lambda ds: ds.assign_coords(lon=np.arange(8) // 2),
    r"pass stations as observations": lambda ds: stations(ds).drop_vars(["lat", "lon"]),
}


@pytest.mark.parametrize("message", GRIDS)
def test_records(record, message):
    with pytest.raises(ValueError, match=message):
        GRIDS[message](record).guard.forecast(1)


MISMATCHES = {
    r"variables 'tas', and the model has 'air'": lambda ds: ds.rename(air="tas"),
    r"variables 'air', 'more', and the model": lambda ds: ds.assign(more=ds.air),
    r"lat \(5 from.*model on lat \(6 from.*Regrid": lambda ds: ds.isel(lat=slice(5)),
    r"values of 'lon' differ": lambda ds: ds.assign_coords(lon=ds.lon + 1),
    r"step is 2 days, and the model's is 1 day": lambda ds: ds.isel(time=slice(0, None, 2)),
    r"plain numbers, and the model's are dates": lambda ds: ds.assign_coords(time=range(730)),
    r"units 'K', which do not convert to 'm'": lambda ds: ds.air.assign_attrs(units="m"),
}


@pytest.mark.parametrize("message", MISMATCHES)
def test_data_that_the_model_does_not_know(record, model, message):
    with pytest.raises(ValueError, match=message):
        MISMATCHES[message](record).guard.forecast(1, model=model)


def profiles(obs):
    frame = (obs + 273.15).to_dataframe().reset_index().rename(columns={"tas": "air"})
    return pd.concat([frame.assign(depth=0.0), frame.assign(depth=50.0)])


OBSERVATIONS = {
    r"'tas' has units 'm', which do not convert to 'K'": lambda o: o.tas.assign_attrs(units="m"),
    r"units 'warmth'": lambda o: o.tas.assign_attrs(units="warmth"),
    r"No usable observation: every value is missing": lambda o: o.where(False),
    r"No usable observation: 36 off the grid": lambda o: o.assign_coords(lat=-o.lat),
    r"match=\{'air': 'tas'\}": lambda o: o.tas.drop_attrs().assign_attrs(units="K"),
    r"no position.*'lat', 'lon'": lambda o: o.drop_vars(["lat", "lon"]),
    r"no time among": lambda o: o.isel(time=0, drop=True),
    r"times are plain numbers": lambda o: o.assign_coords(time=[1, 2, 3]),
    r"'01/02/2003'.*pandas.to_datetime": lambda o: o.assign_coords(time=["01/02/2003", "a", "b"]),
    r"also varies along 'member'": lambda o: o.expand_dims(member=2),
    r"are profiles": profiles,
    r"error of 'tas' is 0": lambda o: o.assign(tas_error=xr.zeros_like(o.tas).drop_attrs()),
    r"list of observations is empty": lambda o: [],
}


@pytest.fixture(scope="module")
def obs(truth):
    return stations(truth.sel(time=slice("2003-01-01", "2003-01-03")))


@pytest.mark.parametrize("message", OBSERVATIONS)
def test_observations(record, model, obs, message):
    with pytest.raises(ValueError, match=message):
        record.guard.assimilate(OBSERVATIONS[message](obs), model=model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"error": 0}, "error=0 .*positive"),
        ({"error": -1.0}, "error=-1.0 .*positive"),
        ({"error": np.nan}, "error=nan .*positive"),
        ({"error": {"air": 0}}, "error=0 .*positive"),
        ({"error": {"wind": 1}}, "error= names 'wind'"),
        ({"error": xr.DataArray(np.arange(12) - 3.0, dims="station")}, "is -3 for 12"),
        ({"match": {"tas": "air"}}, "grid variable: observed variable"),
        ({"members": 0}, "members=0"),
        ({"seed": -1}, "seed=-1"),
        ({"lag": 1.5}, "lag=1.5"),
        ({"bias": "yes"}, "bias='yes'"),
        ({"background": -2}, "background=-2"),
        ({"method": "magic"}, "method='magic' is unknown"),
        ({"method": "guard"}, "Give error="),
        ({"chunks": {"lat": 2}}, "Space is never split"),
        ({"device": "tpu"}, "device='tpu'"),
        ({"time": slice("2003-02", "2003-01")}, "holds 0 of the grid's steps"),
        ({"time": slice(3, 5)}, "3 is not a time"),
    ],
)
def test_arguments_of_assimilate(record, model, obs, options, message):
    with pytest.raises(ValueError, match=message):
        record.guard.assimilate(obs, model=model, **options)


@pytest.mark.parametrize("lead", [0, -3, 2.5, True, "36h", "5", "soon"])
def test_leads(record, model, lead):
    with pytest.raises(ValueError, match="positive whole number of time steps of 1 day"):
        record.guard.forecast(lead, model=model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "neural"}, "kind='neural'"),
        ({"minutes": 0}, "minutes=0"),
        ({"steps": 1.5}, "steps=1.5"),
        ({"periodic": "x"}, "periodic= names 'x'.*'lat', 'lon'"),
        ({"architecture": xguard.Architecture(window=60)}, "too short to train networks on"),
    ],
)
def test_arguments_of_fit(record, options, message):
    with pytest.raises(ValueError, match=message):
        record.guard.fit(**options)


@pytest.mark.parametrize("observed", [False, True])
def test_a_sampler_that_makes_nan_raises(system, observed):
    model, ds = system.model(), system.simulate(12)
    model.prior.dynamics.weights *= 1e12
    past, future = ds.isel(time=slice(2)), ds.isel(time=slice(2, None))
    call = (past.guard.assimilate, future) if observed else (past.guard.forecast, 10)
    with pytest.raises(FloatingPointError, match="produced NaN or infinity at step"):
        call[0](call[1], model=model)


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has CUDA")
def test_cuda_without_a_card(record, model):
    with pytest.raises(RuntimeError, match="finds no CUDA device"):
        record.guard.forecast(1, model=model, device="cuda")
