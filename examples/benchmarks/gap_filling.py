"""Fill a record under moving synthetic clouds, with a prior that saw only the cloudy record.

python examples/benchmarks/gap_filling.py eobs_iberia_tas_djf.nc
"""

import argparse
import time

import numpy as np
import xarray as xr
from scipy import interpolate, ndimage

import xguard

HIDDEN = 0.4
MOST_MODES = 60


def clouds(land: np.ndarray, seed: int) -> np.ndarray:
    """Patches about ten cells across, that last a few days and drift two cells a day."""
    noise = np.random.default_rng(seed).standard_normal(land.shape)
    thickness = ndimage.gaussian_filter(noise, (1, 3, 3), mode="wrap")
    thickness = np.stack([np.roll(frame, 2 * day, 1) for day, frame in enumerate(thickness)])
    return land & (thickness > np.quantile(thickness[land], 1 - HIDDEN))


def interpolated(cloudy: np.ndarray, hidden: np.ndarray) -> np.ndarray:
    """Each day's anomalies, linear between the cells that were seen and nearest beyond them."""
    mean = np.ma.masked_invalid(cloudy).mean(0).filled(np.nan)
    filled = np.where(hidden, mean, cloudy)
    for day, (anomaly, holes) in enumerate(zip(cloudy - mean, hidden, strict=True)):
        if (seen := np.isfinite(anomaly)).any() and holes.any():
            known = np.argwhere(seen), anomaly[seen], np.argwhere(holes)
            nearest = interpolate.griddata(*known, "nearest")
            flat = np.linalg.matrix_rank(known[0] - known[0][0]) < 2
            linear = nearest if flat else interpolate.griddata(*known, "linear")
            filled[day][holes] += np.where(np.isnan(linear), nearest, linear)
    return filled


def dineof(cloudy: np.ndarray, hidden: np.ndarray, truth: np.ndarray) -> tuple[np.ndarray, int]:
    """Iterated EOF filling (Beckers and Rixen 2003), with the number of modes that scores best."""
    land = np.isfinite(truth[0])
    values, holes, wanted = cloudy[:, land], hidden[:, land], truth[:, land]
    mean = np.nanmean(values, 0)
    anomalies, best = np.nan_to_num(values - mean), (np.inf, values, 0)
    for modes in range(1, MOST_MODES + 1):
        for _ in range(100):
            patterns = np.linalg.eigh(anomalies.T @ anomalies)[1][:, -modes:]
            change = (anomalies @ patterns @ patterns.T - anomalies) * holes
            anomalies += change
            if change[holes].std() < 1e-3 * anomalies.std():
                break
        if (error := (anomalies + mean - wanted)[holes].std()) < best[0]:
            best = error, anomalies + mean, modes
        elif modes > best[2] + 3:
            break
    filled = cloudy.copy()
    filled[:, land] = best[1]
    return filled, best[2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("grid", help="a NetCDF file with one variable on time and two dimensions")
    parser.add_argument("--minutes", type=float, help="train a diffusion prior for this long")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    truth = xr.load_dataarray(args.grid)
    hidden = clouds(truth.notnull().values, args.seed)
    cloudy, began = truth.where(~hidden), time.perf_counter()

    model = xguard.fit(cloudy, minutes=args.minutes, seed=0) if args.minutes else None
    ensemble = cloudy.guard.assimilate(model=model, seed=args.seed).sel(time=truth.time)
    seconds = time.perf_counter() - began
    assert (ensemble.values == cloudy.values)[:, cloudy.notnull().values].all()
    eofs, modes = dineof(cloudy.values.astype(float), hidden, truth.values)
    for name, filled in {
        "Spatial interpolation": interpolated(cloudy.values, hidden),
        f"DINEOF, {modes} modes": eofs,
        f"xguard, {seconds:.0f} s": ensemble.values.mean(0),
    }.items():
        print(f"{name:<24} RMSE {np.sqrt(np.mean((filled - truth.values)[hidden] ** 2)):.3f}")
    print(f"{'':<24} spread {np.sqrt(ensemble.values.var(0, ddof=1)[hidden].mean()):.3f}")


if __name__ == "__main__":
    main()
