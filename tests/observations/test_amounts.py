import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import ndimage

import xguard  # noqa: F401
from xguard.observations.amounts import AmountError, fit_amount_error


def test_the_censored_regression_finds_its_terms():
    rng, true = np.random.default_rng(0), AmountError(-0.4, 1.3, 0.5, 0.2)
    background = np.maximum(rng.standard_normal(40_000), 0)
    latent = true.mean(background) + true.size(background) * rng.standard_normal(40_000)
    fitted = fit_amount_error(np.maximum(latent, 0), background, 1.0)
    assert vars(fitted) == pytest.approx(vars(true), abs=0.04)
    assert true.uncensored(np.maximum(latent, 0), background).mean() == pytest.approx(
        latent.mean(), abs=0.02
    )


@pytest.mark.parametrize(("bias", "factor"), [(None, 2), ("station", 1)])
def test_gauges_correct_a_dry_background_if_they_are_trusted(bias, factor):
    rng = np.random.default_rng(0)

    def smooth():
        noise = ndimage.gaussian_filter(
            rng.standard_normal((400, 6, 8)), (0, 1.5, 1.5), mode="wrap"
        )
        return noise / noise.std()

    latent, coords = (
        smooth(),
        {"time": pd.date_range("2001", periods=400), "y": range(6), "x": range(8)},
    )
    grid = xr.DataArray(
        4 * np.maximum(latent, 0) ** 2, coords, name="pr", attrs={"units": "mm/day"}
    )
    truth = grid.copy(data=8 * np.maximum(0.92 * latent + 0.39 * smooth(), 0) ** 2)
    gauges = truth[:, ::2, ::3].to_dataframe().reset_index()
    period = slice(grid.time[-60].values, None)
    result = grid.guard.assimilate(gauges, time=period, bias=bias, seed=0)
    before, after = grid.sel(time=period), truth.sel(time=period)
    assert float(result.mean() / before.mean()) == pytest.approx(factor, rel=0.2)
    wet, truly = (float((own > 0.1).where(before == 0).mean()) for own in (result, after))
    assert wet < truly + 0.08
