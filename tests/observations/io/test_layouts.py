"""Every way of storing the same profiles gives the same table."""

import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import xguard

DEPTH = {"units": "m", "positive": "down"}
CELSIUS = {"units": "degC"}


def profiles(seed):
    """Three stations, each with some casts of some depths."""
    rng = np.random.default_rng(seed)
    rows = [
        (
            f"0{s}",
            10.0 + s,
            -170.0 + s,
            np.datetime64(f"2020-01-{1 + 3 * cast + s:02}"),
            5.0 * level,
        )
        for s in range(3)
        for cast in range(rng.integers(1, 4))
        for level in range(rng.integers(1, 5))
    ]
    frame = pd.DataFrame(rows, columns=["station", "lat", "lon", "time", "depth"])
    return frame.assign(temp=rng.normal(15, 3, len(frame)).round(2))


def features(frame):
    stations, casts = frame.drop_duplicates("station"), frame.drop_duplicates(["station", "time"])
    return stations, casts, frame.groupby(["station", "time"]).size().values


def points(frame):
    return xr.Dataset({name: ("row", frame[name].to_numpy()) for name in frame})


def ragged(frame, count=None, index=None, first=0):
    stations, casts, sizes = features(frame)
    numbers = pd.Index(stations.station).get_indexer(casts.station) + first
    return xr.Dataset(
        {
            "name": ("site", stations.station.to_numpy("S"), {"cf_role": "timeseries_id"}),
            "lat": ("site", stations.lat.values),
            "lon": ("site", stations.lon.values),
            "time": ("cast", casts.time.values),
            "owner": ("cast", numbers, index or {"instance_dimension": "site"}),
            "length": ("cast", sizes, count or {"sample_dimension": "obs"}),
            "z": ("obs", frame.depth.values, DEPTH),
            "temp": ("obs", frame.temp.values, CELSIUS),
        }
    )


def indexed(frame):
    stations, mixed = features(frame)[0], frame.sample(frac=1, random_state=0)
    ds = points(mixed[["time", "depth", "temp"]])
    number = pd.Index(stations.station).get_indexer(mixed.station)
    ds["which"] = "row", number, {"instance_dimension": "station"}
    return ds.assign({n: ("station", stations[n].to_numpy()) for n in ("station", "lat", "lon")})


def padded(frame):
    frame = frame.assign(
        cast=frame.groupby("station").time.rank(method="dense"),
        k=frame.groupby(["station", "time"]).cumcount(),
    )
    ds = frame.set_index(["station", "cast", "k"]).to_xarray().drop_vars(["cast", "k"])
    return ds.assign(time=ds.time.isel(k=0), lat=ds.lat[:, 0, 0], lon=ds.lon[:, 0, 0])


def orthogonal(frame):
    ds = frame.set_index(["depth", "station", "time"]).to_xarray()
    return ds.assign({name: ds[name].max(["depth", "time"]) for name in ("lat", "lon")})


def separate_dimensions(frame):
    """As OceanSITES and Copernicus write it."""
    casts = features(frame)[1]
    ds = frame.set_index(["time", "depth"]).to_xarray().sel(time=casts.time.values)
    return xr.Dataset(
        {
            "temp": (("TIME", "DEPTH"), ds.temp.values),
            "STATION": ("TIME", casts.station.to_numpy()),
            "POSITION_QC": ("POSITION", np.ones(len(casts), "i1")),
        },
        {
            "TIME": casts.time.values,
            "DEPTH": ds.depth.values,
            "LATITUDE": casts.lat.values,
            "LONGITUDE": casts.lon.values,
        },
    )


def own_sample_dimensions(frame):
    """As the World Ocean Database writes it. The first cast has no salinity."""
    ds = ragged(frame)
    fewer = np.append(0, ds.length[1:])
    return ds.assign(
        temp=("temp_obs", frame.temp.values),
        temp_size=("cast", ds.length.values, {"sample_dimension": "temp_obs"}),
        salt=("salt_obs", 20 + frame.temp.values[ds.length.values[0] :]),
        salt_size=("cast", fewer, {"sample_dimension": "salt_obs"}),
    )


LAYOUTS = {
    "points": points,
    "two ragged levels": ragged,
    "before CF 1.6": lambda f: ragged(
        f, {"CF:ragged_row_count": "obs"}, {"CF:ragged_parent_index": "site"}
    ),
    "by standard names": lambda f: ragged(
        f, {"standard_name": "ragged_rowSize"}, {"standard_name": "ragged_parentIndex"}
    ),
    "counted from one": lambda f: ragged(f, first=1),
    "indexed": indexed,
    "padded": padded,
    "orthogonal": orthogonal,
    "separate dimensions": separate_dimensions,
    "own sample dimensions": own_sample_dimensions,
}


def as_rows(table):
    depth = next(name for name in table.coords if str(name).lower() in ("z", "depth"))
    frame = table.rename({depth: "depth"}).to_dataframe()
    frame = frame[["station", "lat", "lon", "time", "depth", "temp"]]
    return frame.sort_values(["station", "time", "depth"], ignore_index=True)


@pytest.mark.parametrize("layout", LAYOUTS)
@given(seed=st.integers(0, 999))
def test_no_value_is_lost_or_invented(layout, seed, tmp_path_factory):
    frame = profiles(seed)
    source = LAYOUTS[layout](frame)
    if seed % 2:
        source.to_netcdf(source := tmp_path_factory.mktemp("layout") / "casts.nc")
    table = xguard.read_observations(source)
    pd.testing.assert_frame_equal(as_rows(table), frame, check_dtype=False)
    if "salt" in table:
        assert table.salt.count() == len(frame) - features(frame)[2][0]
        assert not abs(table.salt - table.temp - 20).max() > 1e-9


@pytest.mark.parametrize("selection", [{"obs": slice(3)}, {"cast": [0]}, {"site": [0]}])
def test_a_ragged_array_that_was_cut_is_refused(selection):
    with pytest.raises(ValueError, match="as after selecting from it"):
        xguard.read_observations(ragged(profiles(1)).isel(selection))


def test_values_of_a_whole_cast_stand_once():
    ds = ragged(profiles(1))
    ds["wind"] = "cast", np.arange(ds.sizes["cast"], dtype=float), {"units": "m s-1"}
    ds["cycle"] = "cast", np.arange(ds.sizes["cast"])
    table = xguard.read_observations(ds)
    assert table.wind.count() == ds.sizes["cast"]
    assert table.temp.count() == ds.sizes["obs"]
    assert table.cycle.count() == table.sizes["obs"]


def test_each_variable_may_have_its_own_times():
    days = {
        n: (n, pd.date_range("2020", periods=k), {"axis": "T"}) for n, k in (("a", 3), ("b", 2))
    }
    ds = xr.Dataset({"u": ("a", [1.0, 2, 3]), "v": ("b", [4.0, 5])}, days | {"lat": 1, "lon": 2})
    table = xguard.read_observations(ds)
    assert table.time.dt.day.values.tolist() == [1, 2, 3, 1, 2]
    assert table.u.fillna(table.v).values.tolist() == [1, 2, 3, 4, 5]


@pytest.fixture
def untidy(tmp_path):
    """Five reports. Each variable has its own way of missing the last two."""
    with netCDF4.Dataset(path := tmp_path / "untidy.nc", "w", format="NETCDF3_CLASSIC") as file:
        file.createDimension("n", 5)

        def add(name, kind, values, **attrs):
            variable = file.createVariable(name, kind, "n")
            variable.set_auto_maskandscale(False)
            variable[: len(values)] = values
            variable.setncatts(attrs)

        add("time", "i4", [0, 60, 120], units="seconds since 2020-01-01 00:00 -05:00")
        add("lat", "f4", [10, 20, 95, 30])
        add("lon", "f4", [350] * 5, units="degrees_east", valid_range=[-180.0, 180.0])
        add("whole", "f4", [1, 2, 3, 4, 5])
        add("unwritten", "f4", [1, 2, 3])
        add("counted", "i2", [1, 2, 3])
        add("packed", "i2", [2, 4, 6], scale_factor=0.5)
        add("marked", "f4", [1, 2, 3, -999.9, -999.9], missing_value=np.float64(-999.9))
        add("ranged", "f4", [1, 2, 3, 70, -70], valid_min=0.0, valid_max=3.0)
        add("both", "i2", [2, 4, 6, 7, 0], scale_factor=0.5, valid_range=np.int16([2, 6]))
        add("stale", "f4", [274, 275, 276], valid_range=[-50.0, 50.0])
    return path


@pytest.mark.filterwarnings("ignore:.*missing_value")
@pytest.mark.parametrize("opening", [None, {}, {"decode_cf": False}, {"chunks": {}}])
def test_missing_values_are_missing_however_the_file_is_opened(untidy, opening):
    source = untidy if opening is None else xr.open_dataset(untidy, **opening)
    table = xguard.read_observations(source)
    for name in ("unwritten", "counted", "packed", "marked", "ranged", "both"):
        np.testing.assert_array_equal(table[name], [1, 2, 3, np.nan, np.nan], name)
    np.testing.assert_array_equal(table.stale, [274, 275, 276, np.nan, np.nan])
    np.testing.assert_array_equal(table.lat, [10, 20, np.nan, 30, np.nan])
    assert (table.lon == 350).all()
    assert table.time.dt.hour.fillna(-1).values.tolist() == [5, 5, 5, -1, -1]


def test_a_missing_time_in_another_calendar_is_no_date():
    time = ("n", [1, np.nan], {"units": "days since 2000-01-01", "calendar": "360_day"})
    table = xguard.read_observations(xr.Dataset({"time": time, "u": ("n", [1.0, 2.0])}))
    assert pd.isna(table.time.values).tolist() == [False, True]


def test_sources_join_in_the_units_and_calendar_of_the_first():
    first = xr.Dataset({"tas": ("time", [1.0], CELSIUS)}, {"time": [np.datetime64("2020-03-01")]})
    second = first.convert_calendar("noleap").assign(tas=("time", [275.15], {"units": "K"}))
    table = xguard.read_observations([first, second.assign_coords(station="B")])
    np.testing.assert_allclose(table.tas, [1, 2])
    assert table.time[0] == table.time[1]
    assert table.station.values.tolist() == ["", "B"]


def flagged(flags, name="temp_qc", **attrs):
    days = pd.date_range("2020", periods=len(flags))
    temp = "time", np.arange(len(flags), dtype=float), {"ancillary_variables": name}
    return xr.Dataset({"temp": temp, name: ("time", flags, attrs)}, {"time": days})


QARTOD = {"flag_values": [1, 2, 3, 4], "flag_meanings": "PASS NOT_EVALUATED SUSPECT FAIL"}


@pytest.mark.parametrize(
    ("source", "good", "kept"),
    [
        (flagged([1, 2, 3, 4], "check", **QARTOD), {}, [0, 1]),
        (flagged([1, 2, 3, 4], **QARTOD), [1, 3], [0, 2]),
        (flagged([1, 2, 3, 4], **QARTOD), {"temp": ["pass"]}, [0]),
        (flagged([1, 2, 3, 4], **QARTOD), "all", [0, 1, 2, 3]),
        (flagged([0, 1, 2], flag_values=[0, 1, 2], flag_meanings="accepted gradient z"), {}, [0]),
        (flagged([0, 1], "how", flag_values=[0, 1], flag_meanings="ship buoy"), {}, [0, 1]),
        (flagged([0, 1, 2, 3], flag_masks=[1, 2], flag_meanings="day sensor_fault"), {}, [0, 1]),
        (
            flagged(np.array(list("1348 "), "S1"), conventions="Argo reference table 2"),
            {},
            [0, 3, 4],
        ),
        (flagged(["good", "Bad", ""]), {}, [0, 2]),
        (flagged([7, 7]), {}, [0, 1]),
    ],
)
def test_flags(source, good, kept):
    assert xguard.read_observations(source, good_flags=good).temp.values.tolist() == kept
    assert xguard.read_observations(source).sizes["obs"] == source.sizes["time"]


@pytest.mark.parametrize(
    ("good", "message"),
    [({}, "does not say what they mean"), ({"salt": [1]}, "names 'salt'"), (1, "give a list")],
)
def test_unclear_flags_are_refused(good, message):
    with pytest.raises(ValueError, match=message):
        xguard.read_observations(flagged([0, 1]), good_flags=good)
