"""xguard beside gridpp, DAPPER and pysteps, for `speed.py`. Install the extra `peers` first.

Each function returns, for xguard and for its peer, a call to time and a function that scores it.
"""

import contextlib
import io
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import xarray as xr

import xguard


def rmse(error):
    return float(np.sqrt(np.nanmean(np.asarray(error) ** 2)))


def stations(grid_file, stations_file, gridpp_python):
    """A year of daily stations into the next year of a grid, with 32 members."""
    air = xr.load_dataarray(grid_file).sortby("lat")
    record, truth = air.sel(time="2013"), air.sel(time="2014")
    obs = xr.load_dataset(stations_file)[["tas"]].sel(time=air.time)
    model, inside = record.guard.fit("gaussian"), {"lat": slice(30, 48), "lon": slice(237, 285)}

    def ours():
        return record.guard.assimilate(obs, time="2014", model=model, match={"air": "tas"}, seed=0)

    # The peer's members are days of the season in the record, and its stations lose their bias.
    departure = obs.tas + 273.15 - record.guard.at(obs).reindex(time=obs.time)
    values = (obs.tas + 273.15 - departure.mean("time")).sel(time="2014").transpose("time", ...)
    lat, lon = np.meshgrid(air.lat, air.lon - 360, indexing="ij")
    given = {"grid_lat": lat, "grid_lon": lon, "lat": obs.lat, "lon": obs.lon, "record": record}
    given |= {"values": values, "errors": departure.std("time")}
    given["at_stations"] = record.guard.at(obs)

    def theirs():
        with tempfile.TemporaryDirectory() as folder:
            inputs, means = Path(folder, "inputs.npz"), Path(folder, "means.npy")
            np.savez(inputs, **given)
            script = Path(__file__).with_name("gridpp_year.py")
            subprocess.run([gridpp_python, script, inputs, means], check=True)
            return truth.copy(data=np.load(means))

    return {
        "xguard": (ours, lambda result: rmse((result.mean("realization") - truth).sel(inside))),
        "gridpp": (theirs, lambda result: rmse((result - truth).sel(inside))),
    }


def lorenz96(cycles=1000, members=7):
    """Lorenz-96 with every point observed, against the LETKF as DAPPER tunes it."""
    with contextlib.redirect_stdout(io.StringIO()):
        import dapper.tools.progressbar
        from dapper.da_methods import LETKF
        from dapper.mods.Lorenz96 import step
        from dapper.mods.Lorenz96.sakov2008 import HMM

    dapper.tools.progressbar.disable_progbar = True
    dapper.set_seed(1)
    HMM.tseq.Ko = cycles - 1
    truth, measured = HMM.simulate()
    coords = {"time": np.arange(cycles + 1), "x": np.arange(40)}
    obs = xr.DataArray(np.vstack([truth[:1], *measured]), coords, name="u")[1:]
    start = obs[:1].copy(data=truth[:1]).assign_coords(time=[0]).to_dataset()
    model = xguard.Dynamics(
        lambda state: state.copy(data={"u": step(state.u.values, 0, 0.05)}), 1, periodic="x"
    )
    options = {"error": 1.0, "start_error": 0.03, "members": members, "lag": 0, "seed": 0}

    def theirs():
        method = LETKF(N=members, rot=True, infl=1.04, loc_rad=4)
        method.assimilate(HMM, truth, measured, liveplots=False)
        return method.stats.mu.a

    def score(means):
        return rmse((means - truth[1:])[cycles // 3 :])

    return {
        "xguard": (
            lambda: start.guard.assimilate(obs, model=model, **options),
            lambda result: score(result.u.values.mean(0)),
        ),
        "DAPPER": (theirs, score),
    }


def radar(radar_file, model_file):
    """Ten nowcasts of an hour with 16 members, scored by their CRPS at the end."""
    with contextlib.redirect_stdout(io.StringIO()):
        from pysteps import motion, nowcasts
    from scores.probability import crps_for_ensemble

    rain, first = xr.load_dataset(radar_file).rain, 6 * 144
    if not Path(model_file).exists():
        rain[:first].guard.fit(seed=0).save(model_file)
    model, wet = xguard.load(model_file), (rain.values > 0.1).mean((1, 2)) > 0.1
    starts = [i for i in range(first + 8, len(rain) - 6, 24) if wet[i]][:10]

    def ours():
        options = {"model": model, "members": 16, "seed": 0}
        return [rain[i - 7 : i + 1].guard.forecast(6, **options).values for i in starts]

    def theirs():
        results = []
        for i in starts:
            recent = rain.values[i - 2 : i + 1].astype(float)
            decibels = np.where(recent > 0.1, 10 * np.log10(recent.clip(0.1)), -15)
            with contextlib.redirect_stdout(io.StringIO()):
                wind = motion.get_method("LK")(decibels)
                options = {"precip_thr": -10, "kmperpixel": 3, "timestep": 10, "seed": 0}
                members = nowcasts.get_method("steps")(decibels, wind, 6, 16, 6, **options)
            results.append(np.where(members > -10, 10 ** (members / 10), 0))
        return results

    def score(results):
        members = xr.DataArray(np.array(results)[:, :, -1, 8:-8, 8:-8])
        truth = xr.DataArray(rain.values[np.add(starts, 6), 8:-8, 8:-8], dims=members[:, 0].dims)
        return float(crps_for_ensemble(members, truth, "dim_1", method="fair"))

    return {"xguard": (ours, score), "pysteps": (theirs, score)}
