"""Functions of the variables, and means over time or area, against exact posteriors."""

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from assimilation.test_exact_posterior import ERROR, KNOWN, MEMBERS, assert_moments
from hypothesis import given
from hypothesis import strategies as st
from systems import line, rms, weather

import xguard
from xguard.assimilation import linalg
from xguard.grid.gridded import Gridded
from xguard.observations.footprint import averaging
from xguard.observations.ingest import ingest
from xguard.observations.quantities import quantities

SPEED = {"speed": lambda u, v: torch.hypot(u, v)}


def measured(ds, obs):
    """The values of `obs`, what their operator makes of `ds`, and the reports."""
    gridded = Gridded(ds)
    known = quantities(gridded, None)
    table = ingest(gridded, obs, error=1.0)
    operator = averaging(table.rows, known, gridded, np.isfinite(gridded.states([0], 0)[0, 0]))
    states, frames = gridded.states(gridded.steps, 0)[0], operator.shape[1] // gridded.size
    stacked = [states[step - np.arange(frames)].ravel() for step in table.rows.step]
    found = np.array([(operator[[i]] @ row)[0] for i, row in enumerate(stacked)])
    return table.rows.value.values, found, table


def with_bounds(obs, **bounds):
    for name, edges in bounds.items():
        obs = obs.assign({f"{name}_bnds": ((*obs[name].dims, "nv"), edges)})
        obs[name].attrs["bounds"] = f"{name}_bnds"
    return obs


@given(
    st.sampled_from([(2, 2), (3, 4), (6, 1), (1, 8)]),
    st.sampled_from([0, -360, -80]),
    st.booleans(),
)
def test_a_block_of_cells_is_their_mean_by_area(block, shift, descending):
    ds = weather(2)
    ds = ds.assign_coords(lon=ds.lon + shift)  # -80 puts the grid across the date line
    area = np.cos(np.radians(ds.lat)) * xr.ones_like(ds.air)
    sizes = {"lat": block[0], "lon": block[1]}
    obs = ((ds.air * area).coarsen(sizes).sum() / area.coarsen(sizes).sum()).to_dataset(name="air")
    obs["air"].attrs = {"units": "K", "cell_methods": "time: mean area: mean"}
    sides = np.array([-1.25, 1.25])[:: -1 if descending else 1]
    lat, lon = (obs[name].values[:, None] + size * sides for name, size in sizes.items())
    obs = with_bounds(obs, lat=lat, lon=(lon + 180) % 360 - 180)
    values, found, _ = measured(ds, obs)
    assert len(values) == obs.air.size
    np.testing.assert_allclose(found, values, atol=1e-3)


def test_a_box_is_the_mean_of_its_sea_and_must_lie_on_the_grid():
    ds = weather(2)
    ds["air"][:, 0, :2] = np.nan
    boxes = pd.DataFrame({"time": ds.time.values[0], "lat": 55.0, "lon": [253.75, 250], "air": 0.0})
    boxes = boxes.assign(lon_lower=boxes.lon - 5, lon_upper=boxes.lon + 5)
    _, found, _ = measured(ds, xguard.read_observations(boxes))
    np.testing.assert_allclose(found, [ds.air[0, 0, 2:4].mean(), 0], atol=1e-3)


@pytest.mark.parametrize("instants", [False, True])
def test_a_mean_over_time_weighs_each_frame_by_its_overlap(instants):
    ds = weather(9)
    weights = [0.5, 1, 1, 0.5] if instants else [1, 1, 1, 0]
    if instants:
        ds.air.attrs["cell_methods"] = "time: point"
    means = [np.average(ds.air[day : day + 4, 2, 3], weights=weights) for day in (1, 4)]
    place = {"lat": ds.lat[2].item(), "lon": ds.lon[3].item(), "time": ds.time.values[[1, 4]]}
    obs = xr.Dataset({"air": ("time", means, {"cell_methods": "time: mean"})}, place)
    obs = with_bounds(obs, time=ds.time.values[[[1, 4], [4, 7]]])
    for source in (obs, xguard.read_observations(obs)):
        values, found, table = measured(ds, source)
        np.testing.assert_allclose(found, values, atol=1e-3)
        assert (table.reports.steps[0], table.reports.steps[-1]) == (1, 6 + instants)
    obs.air.attrs["cell_methods"] = "time: point"
    assert not measured(ds, obs)[2].rows.duration.any()


@pytest.mark.parametrize("way", ["coupled", "enkf", "iterative"])
@pytest.mark.parametrize("lag", [0, 6])
def test_means_over_time_and_space_give_the_exact_posterior(system, way, lag, monkeypatch):
    if way == "iterative":
        monkeypatch.setattr(linalg, "DIRECT_LIMIT", 0)
    frames, truth = KNOWN + 6, system.simulate(KNOWN + 6, seed=2).u.values
    boxes = [(8, 11, 1, 1), (9, 9, 2, 5), (10, 13, 4, 6), (7, 12, 7, 7), (13, 13, 0, 0)]
    operator = np.zeros((len(boxes), *truth.shape))
    for row, (t0, t1, x0, x1) in zip(operator, boxes, strict=True):
        row[t0 : t1 + 1, x0 : x1 + 1] = 1 / ((t1 - t0 + 1) * (x1 - x0 + 1))
    operator = operator.reshape(len(boxes), -1)
    obs = pd.DataFrame(boxes, columns=["time_lower", "time_upper", "x_lower", "x_upper"])
    obs = obs + np.array([-0.5, 0.5, -0.5, 0.5])
    obs["time"], obs["x"] = obs.iloc[:, :2].mean(axis=1), obs.iloc[:, 2:4].mean(axis=1)
    obs["u"] = operator @ truth.ravel() + 0.2

    result = line(truth[:KNOWN]).guard.assimilate(
        obs,
        time=slice(KNOWN, None),
        model=system.model(),
        method="enkf" if way == "enkf" else None,
        error=ERROR,
        lag=lag,
        members=MEMBERS,
        seed=0,
    )
    prior, moments = system.stationary(frames), []
    for t in range(KNOWN, frames):
        seen = np.array([end <= t + lag for _, end, _, _ in boxes])
        matrix = np.vstack([np.eye(truth.size)[: truth[:KNOWN].size], operator[seen]])
        errors = np.diag([1e-10] * truth[:KNOWN].size + [ERROR**2] * seen.sum())
        gain = np.linalg.solve(matrix @ prior @ matrix.T + errors, matrix @ prior).T
        mean = system.offset + gain @ (np.append(truth[:KNOWN], obs.u[seen]) - system.offset)
        variance = np.diag(prior - gain @ matrix @ prior)
        moments.append([part.reshape(truth.shape)[t] for part in (mean, variance)])
    assert_moments(result, *np.swapaxes(moments, 0, 1))


def test_a_mean_that_begins_before_the_run_is_counted_and_not_used(system, capsys):
    obs = pd.DataFrame({"time": 8.0, "time_lower": [1.5, 6.5], "time_upper": 8.5, "x": 0, "u": 5.0})
    system.simulate(8).guard.assimilate(obs, time=8, model=system.model(), error=1)
    assert "1 used; not used: 1 beginning before the period" in capsys.readouterr().err


@pytest.mark.parametrize("background", [False, 0.8])
@pytest.mark.parametrize("error", [ERROR, None])
def test_a_linear_function_is_a_plain_observation(system, background, error):
    truth = system.simulate(14)
    known = truth if background else truth.isel(time=slice(8))
    obs = truth.u[8:, ::3] + np.random.default_rng(0).normal(0, 0.6, (6, 3))
    options = {"model": system.model(), "seed": 0, "background": background or True}
    plain = known.guard.assimilate(obs, error=error, **options)
    sources = (
        [obs[:, :1], (3 * obs[:, 1:] - 40).rename("w")] if error else (3 * obs - 40).rename("w")
    )
    derived = known.guard.assimilate(
        sources,
        operators={"w": lambda u: 3 * u - 40},
        error=error and {"u": error, "w": 3 * error},
        **options,
    )
    assert rms(derived.u - plain.u) < (0.01 if error or background else 0.2) * rms(
        plain.u.std("realization")
    )


@pytest.fixture(scope="module")
def wind(system):
    u, v = (system.simulate(1530, seed=seed).u for seed in (3, 4))
    ds = xr.Dataset({"u": u - 1, "v": v - 7})
    return ds, ds.isel(time=slice(1500)).guard.fit("gaussian", periodic="x")


@pytest.mark.parametrize("speed", [3.0, 6.0])
def test_wind_speed_gives_the_posterior_of_importance_sampling(wind, speed):
    ds, model = wind
    known, options = ds.isel(time=slice(1500)), {"model": model, "seed": 0}
    prior = known.guard.forecast(2, members=20_000, **options).isel(time=1, x=3)
    weights = np.exp(-0.5 * ((np.hypot(prior.u, prior.v) - speed) / ERROR) ** 2)
    obs = pd.DataFrame({"time": [1501.0], "x": 3, "speed": speed})
    result = known.guard.assimilate(
        obs, time=slice(1500, None), operators=SPEED, error=ERROR, members=2000, **options
    ).isel(time=1, x=3)
    for found, sampled in [
        (result.u, prior.u),
        (result.v, prior.v),
        (np.hypot(result.u, result.v), np.hypot(prior.u, prior.v)),
    ]:
        exact = sampled.weighted(weights)
        assert abs(found.mean() - exact.mean()) < 0.25 * exact.std()
        assert float(found.std() / exact.std()) == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("method", ["coupled", "enkf"])
@pytest.mark.parametrize("error", [ERROR, None])
def test_wind_speed_improves_both_components(wind, method, error):
    ds, model = wind
    known, truth = ds.isel(time=slice(1500)), ds.isel(time=slice(1500, None))
    noise = ERROR * np.random.default_rng(0).standard_normal(truth.u.shape)
    obs = (np.hypot(truth.u, truth.v) + noise).rename("speed")
    result = known.guard.assimilate(
        obs, model=model, operators=SPEED, error=error, method=method, seed=0
    )
    free = known.guard.forecast(30, model=model, seed=0)
    miss, free_miss = (rms((e.mean("realization") - truth).to_dataarray()) for e in (result, free))
    assert miss < 0.8 * free_miss
    least = 0.8 if method == "coupled" else 0.6  # the baseline has the sampling noise of 32 members
    assert least < rms(result.std("realization").to_dataarray()) / miss < 1.3


def test_a_square_leaves_members_on_both_roots(system):
    known = system.simulate(8)
    options = {"model": system.model(), "members": 400, "seed": 0}
    centre = known.guard.forecast(1, **options).u[:, 0, 4].mean().item()
    obs = pd.DataFrame({"time": [8.0], "x": 4, "w": 1.0})
    result = known.guard.assimilate(
        obs, operators={"w": lambda u: (u - centre) ** 2}, error=0.1, **options
    )
    roots = result.u.values[:, 0, 4] - centre
    assert 0.4 < (roots > 0).mean() < 0.6
    assert np.quantile(np.abs(np.abs(roots) - 1), 0.98) < 0.2


def test_a_member_outside_a_functions_domain_stays_finite(system):
    obs = pd.DataFrame({"time": [12.0, 13.0], "x": 4, "w": 0.5})
    result = system.simulate(8).guard.assimilate(
        obs, model=system.model(), operators={"w": lambda u: (u - 4).log()}, error=0.1, seed=0
    )
    assert np.isfinite(result.u).all()
    assert result.u[:, :, 4].median() == pytest.approx(4 + np.exp(0.5), abs=0.2)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda wind: wind, "takes 'wind', but the grid's variables are 'u'"),
        (lambda u: np.exp(u), "torch's functions, not numpy's"),
        (lambda u: u.detach(), "cannot be differentiated"),
        (lambda u: u - u.mean(), "at that place alone"),
        (lambda u: (u - 1e4).sqrt(), "NaN or infinity for all the usual values"),
        ("u ** 2", "not a function"),
    ],
)
def test_unusable_functions_are_refused(system, function, message):
    obs = pd.DataFrame({"time": [8.0], "x": 4, "w": 0.5})
    with pytest.raises(ValueError, match=message):
        system.simulate(8).guard.assimilate(
            obs, model=system.model(), operators={"w": function}, error=1
        )


def test_what_cannot_be_combined_is_refused(system):
    ds, options = system.simulate(12), {"model": system.model(), "error": 1}
    point = pd.DataFrame({"time": [10.0], "x": 4, "u": 0.5})
    mean, square = point.assign(time_lower=8.5, time_upper=11.5), {"u": lambda u: u**2}
    for obs, more, message in [
        (mean, {"operators": square, "background": False}, "an operator takes one place and step"),
        (mean, {"method": "guard", "background": False}, "takes no means over time"),
        (point, {"method": "guard", "operators": square}, "takes no operators="),
        (point, {"operators": square}, "Give it as a number in background="),
        (mean.assign(time_upper=2e4), {"members": 999, "chunks": {"time": 9999}}, "can hold 16795"),
        (point, {"operators": {"U": square["u"]}}, "names 'U', but the observations have"),
        (point, {"method": "enkf", "members": 4}, "needs 5 members"),
    ]:
        with pytest.raises(ValueError, match=message):
            ds.guard.assimilate(obs, **options, **more)


def test_a_mean_over_time_moves_a_background_towards_it(system):
    ds = system.simulate(12)
    before = ds.u[9:, 4].mean().item()
    obs = pd.DataFrame(
        {"time": [10.0], "time_lower": 8.5, "time_upper": 11.5, "x": 4, "u": before + 1}
    )
    result = ds.guard.assimilate(
        obs, model=system.model(), error=0.1, background=1, members=500, seed=0
    )
    assert 0.9 < result.u[:, :, 4].mean() - before < 1.05
