import cartopy
import numpy as np
import pytest
import shapefile
import xarray as xr
from matplotlib import pyplot
from systems import stations

import xguard

pyplot.switch_backend("agg")


@pytest.fixture(autouse=True)
def closed():
    yield
    pyplot.close("all")


@pytest.fixture(autouse=True)
def no_coastlines(tmp_path, monkeypatch):
    for key in ("data_dir", "pre_existing_data_dir"):
        monkeypatch.setitem(cartopy.config, key, tmp_path)


@pytest.fixture(scope="module")
def analysed(truth, record, model):
    obs = stations(truth.isel(time=slice(-31, -23)))
    return obs, *record.guard.assimilate(obs, model=model, members=8, seed=0, feedback=True)


def drawn(figure):
    figure.canvas.draw()
    return figure.axes


def test_maps_show_the_mean_the_spread_and_the_stations(analysed):
    obs, ensemble, _ = analysed
    turned = ensemble.transpose(..., "lat")
    mean, spread, *bars = drawn(turned.guard.plot(obs=obs, time="2003-01-03"))
    day = ensemble.air.sel(time="2003-01-03")
    np.testing.assert_allclose(mean.collections[0].get_array(), day.mean("realization"), rtol=1e-6)
    np.testing.assert_allclose(
        spread.collections[0].get_array(), day.std("realization", ddof=1), rtol=1e-3
    )
    np.testing.assert_allclose(mean.collections[1].get_offsets()[:, 0], np.sort(obs.lon + 360))
    assert (mean.get_xlabel(), bars[0].get_ylabel()) == ("lon [degrees_east]", "air [K]")
    assert mean.get_xlim() == (248.75, 268.75)
    assert mean.get_title("left") == "Ensemble mean, 2003-01-03"


def test_coastlines_are_drawn_where_cartopy_has_them(analysed, tmp_path):
    obs, ensemble, _ = analysed
    with shapefile.Writer(
        tmp_path / "shapefiles/natural_earth/physical/ne_110m_coastline"
    ) as coast:
        coast.field("name", "C")
        coast.line([[(-110, 20), (-95, 60)]])
        coast.record("coast")
    mean = drawn(ensemble.guard.plot(obs=obs))[0]
    (coastline,) = (a for a in mean.collections if type(a).__name__ == "FeatureArtist")
    assert len(coastline.get_paths()) == 1
    np.testing.assert_allclose(mean.get_extent(cartopy.crs.PlateCarree())[:2], (-111.25, -91.25))
    stamp = drawn(ensemble.isel(realization=slice(6)).guard.plot("stamps"))[0]
    np.testing.assert_allclose(stamp.get_extent(), mean.get_extent())
    strip = ensemble.assign_coords(lat=ensemble.lat / 100)
    assert (mean.get_aspect(), drawn(strip.guard.plot())[0].get_aspect()) == (1, "auto")


def test_a_point_outside_the_domain_is_refused(analysed):
    with pytest.raises(ValueError, match="inside its domain"):
        analysed[1].isel(lat=0, lon=0).where(False).guard.plot()


def test_a_long_run_in_another_calendar_is_drawn_by_year(analysed):
    years = xr.date_range("2090", periods=8, freq="YS", calendar="360_day")
    (axis,) = drawn(analysed[1].isel(lat=0, lon=0).assign_coords(time=years).guard.plot())
    assert axis.get_xlabel() == "time [year]"
    np.testing.assert_allclose(axis.lines[0].get_xdata(), np.arange(2090, 2098))


def test_only_signed_fields_get_diverging_colours(analysed):
    def colours(field):
        return drawn(field.guard.plot())[0].collections[0].get_cmap().name

    air = analysed[1].air
    assert colours(air) == colours((air - 270).assign_attrs(units="degC")) == "viridis"
    assert colours((air - air[:, -1].mean()).assign_attrs(units="m s-1")) == "RdBu_r"


def test_a_line_is_drawn_in_space_and_time(system):
    forecast = system.simulate(8).guard.forecast(5, model=system.model(), members=6, seed=0)
    mean = drawn(forecast.guard.plot())[0]
    np.testing.assert_allclose(mean.collections[0].get_array(), forecast.u.mean("realization").T)
    assert (mean.get_xlabel(), mean.get_ylabel()) == ("time", "x")
    stamps = [axis for axis in drawn(forecast.guard.plot("stamps")) if axis.get_title("left")]
    assert len(stamps) == 6
    np.testing.assert_allclose(stamps[4].collections[0].get_array(), forecast.u[4].T)


def test_a_point_is_a_fan_in_any_calendar(analysed, truth):
    point = analysed[1].air.isel(lat=1, lon=2)
    celsius = (truth.air.isel(lat=1, lon=2) - 273.15).assign_attrs(units="degC")
    median, reference = drawn(point.guard.plot(reference=celsius))[0].lines
    np.testing.assert_allclose(median.get_ydata(), point.median("realization"))
    np.testing.assert_allclose(reference.get_ydata(), truth.air[-31:-23, 1, 2], rtol=1e-5)
    assert (
        "days since 2003-01-01"
        in drawn(point.convert_calendar("noleap").guard.plot())[0].get_xlabel()
    )


def test_scores_and_departures(analysed, truth, model):
    forecast = truth.guard.forecast(5, start=truth.time[730:750:5], model=model, members=4, seed=0)
    scores = forecast.guard.verify(truth, by="lead")
    sizes = drawn(scores.guard.plot())[0]
    np.testing.assert_allclose(sizes.lines[0].get_xydata().T, [[1, 2, 3, 4, 5], scores.air_rmse])
    assert (sizes.get_xlabel(), sizes.get_ylabel()) == ("forecast period [days]", "air [K]")
    bars = drawn(scores.guard.plot("ranks"))[0].patches
    np.testing.assert_allclose(
        [bar.get_height() for bar in bars], scores.air_rank_histogram.mean("forecast_period")
    )
    before, after = drawn(analysed[2].guard.plot())[1].lines
    assert (after.get_ydata() < before.get_ydata()).all()


def test_training_curves(model):
    ks = xguard.load("ks")
    curve = {line.get_label(): line.get_ydata() for line in drawn(ks.plot())[0].lines}["mean"]
    assert curve.min() == pytest.approx(ks.training["stages"]["mean"]["relative_error"])
    with pytest.raises(ValueError, match="no network"):
        model.plot()


def test_users_strings_stay_text(record):
    name = r"<script>$\bad{$"
    model = record.air.rename(name).assign_attrs(units="K").guard.fit("gaussian")
    assert "<script>" not in model._repr_html_()
    assert "&lt;script&gt;" in model._repr_html_()
    forecast = record.air.rename(name).guard.forecast(1, model=model, members=2)
    assert drawn(forecast.guard.plot())[2].get_ylabel().replace(r"\$", "$") == f"{name} [K]"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda e: e.isel(realization=0).guard.plot(), "xarray's own"),
        (lambda e: e.guard.plot("ranks"), "'stamps'"),
        (lambda e: e.assign(twice=2 * e.air).guard.plot(), "'air', 'twice'"),
        (lambda e: xr.concat([e, e], "trajectory").guard.plot(), "Select a trajectory"),
        (lambda e: e.isel(lat=0, lon=0).guard.plot(reference=e.air[0]), "along 'time' alone"),
    ],
)
def test_refusals(analysed, call, message):
    with pytest.raises(ValueError, match=message):
        call(analysed[1])
