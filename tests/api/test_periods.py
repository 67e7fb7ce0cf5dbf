"""The periods that calls are asked for, possible and impossible."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from systems import stations

from xguard.api.period import requested_steps
from xguard.grid.clock import find_clock


@pytest.mark.parametrize(
    ("first", "last"),
    [
        ("2003-01-02T00:00:00.000000000", "2003-01-04T00:00:00.000000000"),
        ("2003-01-01 00:00:00.5", "2003-01-04 00:00:00.5"),
        ("2003-01-02T01:00+01:00", "2003-01-04T00:00Z"),
    ],
)
@pytest.mark.parametrize("calendar", ["standard", "360_day"])
def test_exact_times_as_text(first, last, calendar):
    times = xr.date_range(
        "2003-01-01", periods=9, calendar=calendar, use_cftime=calendar != "standard"
    )
    assert requested_steps(slice(first, last), find_clock(times.values)[0], []).tolist() == [
        1,
        2,
        3,
    ]


@pytest.mark.parametrize(
    "period", [slice("2001-02-20", "2001-12-10"), slice("2001-07", "2003-01-05")]
)
def test_a_period_of_several_winters_is_what_xarray_selects(truth, period):
    winters = truth.sel(time=truth.time.dt.season == "DJF")
    result = winters.guard.assimilate(stations(winters, 3), time=period, members=2, chunks="auto")
    np.testing.assert_array_equal(result.time, winters.time.sel(time=period))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lead": 1, "members": 10**7}, "at most 100,000"),
        ({"lead": 10**7, "chunks": "auto"}, "at most 1,000,000 steps"),
        ({"lead": 10**5, "chunks": 1}, "larger chunks="),
        ({"lead": 10**6, "members": 10**5, "store": "out"}, "disk|tasks"),
        ({"time": slice("2003", "9999"), "store": "out"}, "under 1000000 steps"),
    ],
)
def test_an_impossible_request_is_refused(record, model, options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    call = record.guard.forecast if "lead" in options else record.guard.assimilate
    with pytest.raises((ValueError, OSError), match=message):
        call(model=model, **options)
    assert not list(tmp_path.glob("*out*"))


def test_dates_past_the_range_of_nanoseconds_do_not_wrap(record):
    times = pd.date_range(end="2262-04-10", periods=400, unit="ns")
    result = record.isel(time=slice(400)).assign_coords(time=times).guard.forecast(3, members=2)
    assert result.time.dt.strftime("%Y-%m-%d").values.tolist()[-1] == "2262-04-13"
