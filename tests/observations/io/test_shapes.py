"""Tables of any shape and format read as their plain equivalents, or are refused with a remedy."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import xguard

PLAIN = pd.DataFrame(
    {
        "station": ["007", "008", "007", "008"],
        "time": pd.to_datetime(["2020-02-29 06:30"] * 2 + ["2020-12-31 18:00"] * 2),
        "lat": [40.5, 41.0] * 2,
        "lon": [-3.25, 2.5] * 2,
        "tas": [1.5, -2.0, 3.25, 4.0],
    }
)
PLACES, VALUES = PLAIN[["station", "lat", "lon"]][:2], PLAIN[["station", "time", "tas"]]


def rows(source, name="tas", **options):
    table = xguard.read_observations(source, **options).rename({name: "tas"})
    frame = table.to_dataframe()[list(PLAIN)].dropna(subset="tas")
    frame = frame.astype({"time": PLAIN.time.dtype, "station": PLAIN.station.dtype})
    return frame.sort_values(["time", "station"]).reset_index(drop=True)


def same(source, name="tas", **options):
    pd.testing.assert_frame_equal(rows(source, name, **options), PLAIN)


def saved(tmp_path, frame, name="obs.csv"):
    (path := tmp_path / name).write_text(frame if type(frame) is str else frame.to_csv(index=False))
    return path


@pytest.mark.parametrize(
    "parts",
    [
        {"YEAR": "%Y", "DOY": "%j", "HR": "%H%M"},
        {"YYYY": "%Y", "MM": "%m", "DD": "%d", "hh": "%H", "mm": "%M"},
        {"Year": "%Y", "MO": "%m", "DY": "%d", "Hour": "%H", "Minute": "%M"},
        {"valid": "%Y-%m-%d %H:%M"},
    ],
    ids=lambda parts: "-".join(parts),
)
def test_every_part_of_a_date_counts(tmp_path, parts):
    dates = {name: PLAIN.time.dt.strftime(form) for name, form in parts.items()}
    same(saved(tmp_path, PLAIN.drop(columns="time").assign(**dates)))


@given(st.permutations(range(8)))
def test_a_long_table_keeps_its_quantities_apart_in_any_order_and_units(order):
    long = PLAIN.rename(columns={"tas": "value"})
    warm = long.assign(parameter="tas", units=["degC", "degC", "K", "degC"])
    warm.loc[2, "value"] += 273.15
    table = pd.concat([warm, long.assign(parameter="pr", units="mm", value=7.0)]).iloc[list(order)]
    same(table)
    assert xguard.read_observations(table).pr.attrs["units"] == "mm"


def test_any_column_can_be_given_its_role(tmp_path):
    names = {"time": "Zeit", "lat": "Breite", "lon": "Laenge", "station": "Kennung"}
    table = PLAIN.rename(columns=names | {"tas": "Wert"}).assign(Groesse="tas", date="2001-01-01")
    columns = names | {"variable": "Groesse", "value": "Wert"}
    same(table, columns=columns)
    same(saved(tmp_path, table), columns=columns)
    with pytest.raises(ValueError, match="columns= names 'when'"):
        xguard.read_observations(PLAIN, columns={"time": "when"})


def test_values_may_come_apart_from_their_stations(tmp_path):
    same([VALUES, PLACES])
    same([saved(tmp_path, PLACES.assign(opened="1950-01-01"), "list.csv"), saved(tmp_path, VALUES)])
    wide = VALUES.pivot(index="time", columns="station", values="tas")
    same([wide, PLACES], "unnamed")
    same([saved(tmp_path, wide.reset_index()), PLACES], "unnamed")
    with pytest.raises(ValueError, match="leading zeros"):
        xguard.read_observations([VALUES, PLACES.assign(station=[7, 8])])
    with pytest.raises(ValueError, match="several rows for '007'"):
        xguard.read_observations([VALUES, pd.concat([PLACES, PLACES.assign(lat=0)])])


def test_other_formats(tmp_path):
    PLAIN.to_parquet(tmp_path / "obs.parquet")
    PLAIN.to_excel(tmp_path / "obs.xlsx", index=False, startrow=2)
    xguard.read_observations(PLAIN).to_zarr(tmp_path / "obs.zarr", zarr_format=2)
    for suffix in ("parquet", "xlsx", "zarr"):
        same(tmp_path / f"obs.{suffix}")


def test_points_in_any_projection():
    import geopandas

    points = geopandas.points_from_xy(PLAIN.lon, PLAIN.lat, crs=4326).to_crs(3035)
    same(geopandas.GeoDataFrame(VALUES, geometry=points))


def test_text_matters_only_in_a_column_that_is_used(tmp_path, record, model):
    table = PLAIN.assign(time=record.time.values[-4:], air=["280", "281", "T", "282"])
    same(saved(tmp_path, PLAIN.assign(pr=["0.1", "T", "0", "2"])))
    with pytest.raises(ValueError, match="Line 4 of 'air'"):
        record.guard.assimilate(saved(tmp_path, table), model=model)


def test_a_dash_under_a_header_is_no_unit(tmp_path):
    head, body = PLAIN.to_csv(index=False).split("\n", 1)
    path = saved(tmp_path, f"{head}\n-,-,degrees_north,degrees_east,-\n{body}")
    same(path)
    assert "units" not in xguard.read_observations(path).tas.attrs


@pytest.mark.parametrize(
    "flags", [{"tas_qc_agg": [1, 4, 2, 3]}, {"tas_ATTRIBUTES": [",,N,", ",I,N,", "T,,7,", ",X,7"]}]
)
def test_reports_that_failed_their_providers_checks_are_not_used(record, model, flags):
    time = record.time.values[-1] + np.timedelta64(1, "D")
    table = pd.DataFrame({"time": time, "lat": record.lat[:4], "lon": record.lon[:4], **flags})
    table = table.assign(tas=record.air.values[-1].diagonal()[:4])
    options = {"model": model, "match": {"air": "tas"}, "error": 1.0, "feedback": True}
    status = record.guard.assimilate(table, **options)[1].status.values
    assert status.tolist() == ["used", "flagged"] * 2


def test_rows_that_a_column_tells_apart_are_not_averaged(record, model):
    table = record.air[-3:, :2, :2].to_dataframe().reset_index()
    both = pd.concat([table.assign(sensor="mast"), table.assign(sensor="soil", air=table.air + 3)])
    options = {"model": model, "background": False, "error": 1.0}
    with pytest.raises(ValueError, match="differ in the column 'sensor'"):
        record.guard.assimilate(both, **options)
    record.guard.assimilate(both, columns={"variable": "sensor"}, match={"air": "mast"}, **options)


def test_a_ragged_file_that_names_the_wrong_dimension():
    ragged = xr.Dataset(
        {
            "count": ("site", [2, 2], {"sample_dimension": "site"}),
            "station": ("site", ["007", "008"]),
            "lat": ("site", PLACES.lat),
            "lon": ("site", PLACES.lon),
            "time": ("row", PLAIN.time[[0, 2, 1, 3]]),
            "tas": ("row", PLAIN.tas[[0, 2, 1, 3]]),
        }
    )
    same(ragged)
