import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from systems import line, rms, stations

import xguard
from xguard.assimilation import linalg
from xguard.assimilation.likelihood import Likelihood
from xguard.grid.gridded import Gridded
from xguard.observations.ingest import ingest
from xguard.observations.operator import interpolation, locate

WEEK = slice("2003-01-01", "2003-01-07")


def points(**coordinates):
    return xr.Dataset({name: ("obs", np.ravel(v).astype(float)) for name, v in coordinates.items()})


def operator(ds, table, domain=None):
    grid = Gridded(ds).grid
    index = locate(table, grid)
    domain = np.ones(grid.cells, bool) if domain is None else domain
    return interpolation(index, np.zeros(len(index), int), grid, domain)


def state(ds):
    gridded = Gridded(ds)
    return gridded.states(gridded.steps[:1], 0)[0, 0]


def reports(ds, obs, error=None, match=None):
    gridded = Gridded(ds)
    return ingest(gridded, obs, match=match, error=error)


@pytest.fixture(scope="module")
def obs(truth):
    return stations(truth, bias=np.linspace(-5, 5, 12)).sel(time=slice("2002-06", "2003-01-07"))


@pytest.fixture(scope="module")
def analyse(record, model):
    def run(obs, **options):
        options = {"time": WEEK, "model": model, "members": 10, "seed": 0} | options
        return record.guard.assimilate(obs, **options).air

    return run


@given(st.integers(0, 999))
def test_a_masked_field_gives_the_masking_matrix(record, seed):
    frames = record.isel(time=[0, 1])
    mask = xr.DataArray(np.random.default_rng(seed).random((6, 8)) < 0.3, dims=("lat", "lon"))
    table = xguard.read_observations(frames.isel(time=0).where(mask))
    matrix = operator(frames, table).toarray()
    assert set(np.unique(matrix)) <= {0, 1}
    assert (matrix.sum(1) == 1).all()
    assert len(matrix) == mask.sum()
    np.testing.assert_array_equal(matrix @ state(frames), table.air)


@given(st.floats(42.5, 55), st.floats(250, 267.5), st.sampled_from([0, -360, 360]))
def test_stations_are_interpolated_in_any_longitude_convention(record, lat, lon, turn):
    found = operator(record, points(lat=lat, lon=lon + turn)) @ state(record)
    assert found[0] == pytest.approx(float(record.air[0].interp(lat=lat, lon=lon)), abs=0.03)


def test_a_global_grid_interpolates_across_its_seam(record):
    globe = record.assign_coords(lon=45.0 * np.arange(8))
    found = operator(globe, points(lat=[50, 50], lon=[-9, 351])) @ state(globe)
    edge = globe.air[0].sel(lat=50)
    np.testing.assert_allclose(found, 0.8 * edge[0] + 0.2 * edge[-1], rtol=1e-6)


def test_a_rotated_grid_is_located_by_latitude_and_longitude(record):
    def position(y, x):
        return {"lat": 40 + 0.5 * y + 0.2 * x, "lon": 178 + 0.6 * x - 0.2 * y}

    mesh = {name: (("y", "x"), values) for name, values in position(*np.indices((6, 8))).items()}
    ds = xr.Dataset({"air": (("time", "y", "x"), record.air.values[:3])}, mesh)
    y, x = np.array([0, 2.3, 4.9, 9]), np.array([0, 6.6, 1.2, 3])
    index = locate(points(**position(y, x)), Gridded(ds).grid)
    np.testing.assert_allclose(index[:3], np.stack([x, y], 1)[:3], atol=0.02)
    assert np.isnan(index[3]).all()


def test_a_coast_uses_only_cells_in_the_domain(system):
    domain = np.arange(8) >= 3
    matrix = operator(system.simulate(3), points(x=[2.5, 1.5]), domain).toarray()
    np.testing.assert_array_equal(matrix, [np.eye(8)[3], np.zeros(8)])


@given(st.integers(0, 99))
def test_the_operator_is_differentiable_and_its_gradient_is_its_adjoint(seed):
    generator = torch.Generator().manual_seed(seed)
    rows, columns = (torch.randint(n, (12,), generator=generator) for n in (4, 9))
    weights, x, v = (torch.randn(s, generator=generator) for s in ((12,), (2, 9), (2, 4)))
    likelihood = Likelihood(
        rows, columns, weights, 9, v, torch.ones(4), -torch.ones(4).long(), torch.ones(4, 0)
    )
    (gradient,) = torch.autograd.grad(likelihood(x.requires_grad_()), x, v)
    torch.testing.assert_close(gradient, likelihood.adjoint(v))


def as_frame(obs):
    frame = obs.to_dataframe().reset_index().rename(columns={"tas": "air"})
    return frame.assign(air=frame.air + 273.15)


def with_strays(obs):
    frame = as_frame(obs)
    strays = [frame.assign(lat=10.0), frame.assign(lon=np.nan), frame.assign(time=pd.NaT)]
    return pd.concat([frame, *strays, frame.assign(air=np.inf)])


def in_local_time(obs):
    frame = as_frame(obs)
    return frame.assign(time=frame.time.dt.tz_localize("UTC").dt.tz_convert("America/Denver"))


LAYOUTS = {
    "transposed": lambda obs: obs.transpose().isel(station=slice(None, None, -1)),
    "east longitudes": lambda obs: obs.assign_coords(lon=obs.lon + 360),
    "fahrenheit": lambda obs: (1.8 * obs.tas + 32).assign_attrs(obs.tas.attrs, units="degF"),
    "other names": lambda obs: obs.rename(
        lat="LATITUDE", lon="LONGITUDE", time="TIME"
    ).reset_coords(),
    "labelled at noon": lambda obs: obs.assign_coords(time=obs.time + np.timedelta64(12, "h")),
    "cftime": lambda obs: obs.convert_calendar("standard", use_cftime=True),
    "lazy": lambda obs: obs.chunk(station=5),
    "table": xguard.read_observations,
    "split": lambda obs: [obs.isel(station=slice(5)), as_frame(obs.isel(station=slice(5, None)))],
    "twice": lambda obs: [obs, obs],
    "shuffled rows": lambda obs: as_frame(obs).sample(frac=1, random_state=0),
    "indexed rows": lambda obs: as_frame(obs).set_index(["station", "time"]),
    "text times": lambda obs: as_frame(obs).astype({"time": str}),
    "nullable columns": lambda obs: as_frame(obs).convert_dtypes(),
    "local time": in_local_time,
    "rejected rows": with_strays,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_way_observations_are_stored_does_not_matter(analyse, obs, layout):
    xr.testing.assert_allclose(analyse(LAYOUTS[layout](obs)), analyse(obs), atol=2e-3, rtol=0)


def test_a_path_is_read(analyse, obs, tmp_path):
    obs.to_netcdf(path := tmp_path / "stations.nc")
    xr.testing.assert_equal(analyse(path), analyse(obs))
    table = xguard.read_observations(str(path))
    assert dict(table.sizes) == {"obs": obs.tas.size}
    assert set(table.coords) == {"time", "lat", "lon", "station"}
    assert table.tas.attrs == obs.tas.attrs


def test_the_summary_counts_what_was_used_and_why_not(analyse, obs, capsys):
    moved = obs.assign_coords(lat=obs.lat.where(obs.station != "S03", 80.0))
    analyse(moved.sel(time=slice("2002-12-22", None)))
    summary = capsys.readouterr().err
    assert "air from tas (degC to K)" in summary
    assert "77 used; not used: 17 off the grid, 110 outside the period" in summary
    assert "removed at 11 stations by the overlap" in summary


def test_cell_methods_choose_among_variables_of_one_standard_name(record, obs):
    highest = obs.tas.assign_attrs(cell_methods="time: maximum")
    assert reports(record, obs.assign(tasmax=highest)).reports.pairing == [
        "air from tas (degC to K)"
    ]
    with pytest.raises(ValueError, match="'tas', 'again' could each measure 'air'"):
        reports(record, obs.assign(again=obs.tas))
    assert (
        "again"
        in reports(record, obs.assign(again=obs.tas), match={"air": "again"}).reports.pairing[0]
    )
    with pytest.raises(ValueError, match=r"match=\{'air': 'tas'\}"):
        reports(record, obs.assign(tas=highest))


@pytest.mark.parametrize("name", ["t", "T", "height", "depth"])
def test_a_variable_may_be_named_like_an_axis(record, name):
    times = pd.date_range("2003-01-01", periods=4, freq="12h")
    frame = pd.DataFrame({name: [1.0, 3, 5, 7], "date": times, "lat": 50.0, "lon": 255.0})
    ds = record.rename(air=name)
    assert reports(ds, frame.assign(level=[4, 3, 2, 1])).rows.value.tolist() == [1, 3, 5, 7]
    assert len(reports(ds, ds.isel(time=0)).rows) == 48


def test_errors_are_scaled_but_never_offset(record, obs):
    own = obs.assign(spread=xr.full_like(obs.tas, 1.8))
    own.tas.attrs = obs.tas.attrs | {"ancillary_variables": "spread"}
    own.spread.attrs = {"standard_name": "air_temperature standard_error", "units": "degF"}
    np.testing.assert_allclose(reports(record, own).rows.error, 1)
    assert set(reports(record, own, error={"air": 0.25}).rows.error) == {0.25}
    each = xr.DataArray(np.arange(1.0, 13), {"station": obs.station.values})[::-1]
    rows = reports(record, own, error=each).rows
    assert (rows.error == rows.station.str[1:].astype(int) + 1).all()


def test_each_stations_bias_and_error_are_learned(truth, record):
    offset, noise = np.linspace(-8, 8, 12), np.linspace(0.3, 1.5, 12)
    obs = stations(truth, bias=offset, noise=noise[:, None])
    swing = 2 * np.sin(2 * np.pi * np.arange(truth.sizes["time"]) / 365.25)
    obs.tas.values += swing
    learned = record.guard.learn_bias(obs).swap_dims(site="station").sortby("station")
    np.testing.assert_allclose(learned.bias, offset, atol=0.2)
    np.testing.assert_allclose(learned.bias_cycle.sel(harmonic="year_sin"), 2, atol=0.3)
    np.testing.assert_allclose(learned.error, noise, rtol=0.2)


@pytest.mark.parametrize("solver", ["direct", "iterative"])
def test_stations_that_share_their_error_do_not_count_as_many(analyse, truth, solver, monkeypatch):
    if solver == "iterative":
        monkeypatch.setattr(linalg, "DIRECT_LIMIT", 0)
    obs = stations(truth, count=60, noise=0.2)
    obs.tas.values += 1.5 * np.random.default_rng(1).standard_normal(truth.sizes["time"])
    result = analyse(obs, time="2003-01", members=32)
    error = rms(result.mean("realization") - truth.air)
    assert 0.7 < rms(result.std("realization")) / error < 1.3


def test_an_empty_variable_does_not_empty_the_table(obs):
    history = xr.DataArray(np.empty((0, obs.sizes["time"])), dims=("change", "time"))
    assert xguard.read_observations(obs.assign(history=history)).sizes["obs"] == obs.tas.size


def test_station_bias_is_removed_unless_the_stations_are_trusted(analyse, truth):
    warm = stations(truth, bias=3.0)
    corrected, trusted = (analyse(warm, bias=bias) - truth.air for bias in ("station", None))
    assert abs(corrected.mean()) < 0.3
    assert trusted.mean() > 2


@pytest.mark.parametrize("noise", [0.2, 1.5])
def test_an_unknown_error_is_estimated_without_any_overlap(system, noise):
    rng, truth = np.random.default_rng(0), system.simulate(160)
    obs = line(truth.u.values[10:] + noise * rng.standard_normal((150, 8)), 10)
    obs = obs.where(rng.random((150, 8)) < 0.7)
    results = [
        truth.isel(time=slice(10))
        .guard.assimilate(obs, model=system.model(), error=error, seed=0)
        .u
        for error in (None, noise)
    ]
    estimated, told = (rms(r.mean("realization") - truth.u) for r in results)
    assert estimated < 1.1 * told
    assert 0.8 < rms(results[0].std("realization")) / estimated < 1.25


def test_a_backgrounds_error_is_estimated(system):
    rng, truth = np.random.default_rng(0), system.simulate(60)
    deviation = np.sqrt(np.diag(system.noise))
    wrong = truth + rng.multivariate_normal(np.zeros(8), system.noise, 60) / deviation
    obs = (truth + 0.1 * rng.standard_normal((60, 8))).where(truth.x % 2 == 0)
    result = wrong.guard.assimilate(obs, model=system.model(), error=0.1, seed=0).u
    error = rms(result.mean("realization") - truth.u)
    told = wrong.guard.assimilate(obs, model=system.model(), error=0.1, background=1.0, seed=0).u
    assert error < 1.05 * rms(told.mean("realization") - truth.u) < 0.7 * rms(wrong.u - truth.u)
    assert 0.75 < rms(result.std("realization")) / error < 1.3


def test_the_truth_cannot_be_its_own_background(truth, record):
    obs = truth.sel(time=WEEK).where(truth.lon == 255)
    with pytest.raises(ValueError, match="background=False"):
        truth.guard.assimilate(obs)
    hidden = truth.sel(time=slice("2003-01-07")).guard.assimilate(obs, background=False, seed=0)
    xr.testing.assert_equal(hidden, record.guard.assimilate(obs, seed=0))
    with pytest.raises(ValueError, match="has not seen the answer"):
        truth.guard.assimilate(truth.where(truth.lon == 255), background=False)


def test_a_period_without_observations_is_a_forecast(analyse, obs, record, model):
    with pytest.warns(UserWarning, match="No observation in the period"):
        result = analyse(obs.sel(time="2002"))
    np.testing.assert_array_equal(
        result, record.guard.forecast(7, model=model, members=10, seed=0).air
    )


def test_a_filter_never_sees_the_future(analyse, obs):
    changed = obs.copy(deep=True)
    changed.tas[:, -1] += 5
    xr.testing.assert_equal(analyse(obs, lag=0)[:, :-1], analyse(changed, lag=0)[:, :-1])
    assert not analyse(obs)[:, -2].equals(analyse(changed)[:, -2])


def test_observations_whose_time_has_no_labels_are_refused(record, model):
    with pytest.raises(ValueError, match="'time' has no labels"):
        record.guard.assimilate(record.tail(time=2).drop_vars("time"), model=model, error=1)
