import gzip

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import xguard

CLEAN = """station,time,lat,lon,tas
007,2014-01-02T06:00,40.5,-105.25,-1.5
NA,2014-01-13T18:00,41.0,-104.5,
007,2014-01-13T18:00,40.5,-105.25,1234.25
NA,2014-01-14T00:00,41.0,-104.5,0.125
"""


def replaced(*pairs):
    text = CLEAN
    for old, new in pairs:
        assert old in text
        text = text.replace(old, new)
    return text


def dated(form):
    times = ("2014-01-02T06:00", "2014-01-13T18:00", "2014-01-14T00:00")
    return replaced(*((time, pd.Timestamp(time).strftime(form)) for time in times))


SAME = {
    "windows": "\ufeff" + replaced(("\n", "\r\n")),
    "tabs": replaced((",", "\t")),
    "decimal commas": replaced((",", ";"), (".", ",")),
    "grouped": replaced((",", ";"), (".", ","), ("1234,", "1.234,")),
    "thousands": replaced(("1234.25", '"1,234.25"')),
    "titled": "Station data, 2014\n# by date and time\n\n" + CLEAN + "\n,,,,\n# end\n",
    "joined": CLEAN + CLEAN.splitlines()[0],
    "totals": CLEAN + "Total,,163,-419.5,1232.875\n",
    "padded": replaced((",", " , ")),
    "trailing delimiters": replaced(("\n", ",\n")),
    "capitals": replaced(("station,time,lat,lon", "Station,Date,Latitude,LONGITUDE")),
    "marks for missing": replaced(("-104.5,\n", "-104.5,n/a\n")),
    "sentinel": replaced(("-104.5,\n", "-104.5,-9999\n")),
    "compass": replaced(("40.5", "40.5N"), ("-105.25", "105.25 °W")),
    "minus signs": replaced((",-", ",−")),
    "day first": dated("%d/%m/%Y %H:%M"),
    "month first": dated("%m/%d/%Y %I:%M %p"),
    "month names": dated("%d %b %Y %H:%M"),
    "compact": dated("%Y%m%d%H%M"),
    "offsets": replaced(("02T06:00", "01T23:00-07:00"), ("T00:00", " 00:00 UTC")),
    "date and time": dated("%Y-%m-%d,%H:%M").replace("time", "date,time"),
    "year, month, day": dated("%Y,%m,%d,%H").replace("time", "year,month,day,hour"),
}


def read(tmp_path, text):
    (path := tmp_path / "stations.csv").write_bytes(text.encode() if type(text) is str else text)
    return xguard.read_observations(path)


def test_a_clean_file(tmp_path):
    table = read(tmp_path, CLEAN)
    assert table.station.values.tolist() == ["007", "007", "NA"]
    assert table.tas.values.tolist() == [-1.5, 1234.25, 0.125]
    assert table.time[0] == np.datetime64("2014-01-02T06:00")
    (path := tmp_path / "stations.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    xr.testing.assert_identical(xguard.read_observations(path), table)


@pytest.mark.parametrize("form", SAME)
def test_the_way_a_file_was_saved_does_not_matter(tmp_path, form):
    xr.testing.assert_equal(read(tmp_path, SAME[form]), read(tmp_path, CLEAN))


@pytest.mark.parametrize("header", ["tas (degF)", "tas [degF]", "tas\n,UTC,degrees_north,,degF"])
def test_units_come_from_the_header_or_the_row_under_it(tmp_path, header):
    table = read(tmp_path, replaced(("tas", header)))
    assert table.tas.attrs == {"units": "degF"}
    xr.testing.assert_equal(table, read(tmp_path, CLEAN))


def test_a_column_of_time_zones():
    frame = pd.DataFrame(
        {"time": "2014-07-01 12:00", "timezone": ["America/Denver", "UTC"], "u": 1}
    )
    assert xguard.read_observations(frame).time.dt.hour.values.tolist() == [18, 12]


AMBIGUOUS = {
    "day or the month comes first": dated("%d/%m/%Y").replace("13/", "03/").replace("14/", "04/"),
    "'02/01/14' is no date": dated("%d/%m/%y"),
    "Line 4 of 'tas'.*'T' among numbers": replaced(("1234.25", "T")),
    "Line 2.*more cells than the header": replaced(("-1.5", "-1,5")),
    "thousands or decimals": replaced((",", ";"), (".", ","), ("1234,25", "1.234")),
    "several columns named 'lat'": replaced(("lon", "lat")),
    "'1.5 C' among numbers": replaced(("-1.5", "1.5 C"), ("1234.25", "2.5 C"), ("0.125", "0.1 C")),
    "has 'K' under it": replaced(("tas", "tas (degF)\n,UTC,,,K")),
    "no header": CLEAN.partition("\n")[2],
    "marked 'EST'": replaced(("time", "time (EST)")),
    "not UTF-8": replaced(("007", "Zürich")).encode("cp1252"),
}


@pytest.mark.parametrize("message", AMBIGUOUS)
def test_what_is_ambiguous_is_refused(tmp_path, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, AMBIGUOUS[message])


def test_a_spreadsheets_day_numbers_are_refused_with_their_remedy(tmp_path, record, model):
    (path := tmp_path / "stations.csv").write_text(dated("416%d.5").replace("tas", "air"))
    with pytest.raises(ValueError, match="days since 1899-12-30"):
        record.guard.assimilate(path, model=model)
