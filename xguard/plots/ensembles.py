"""One variable of an ensemble: in space and time, on maps, or at a point."""

from collections.abc import Hashable
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from matplotlib import colormaps
from matplotlib.figure import Figure

from xguard.grid.axes import find, is_mesh, positions_along
from xguard.grid.mesh import Mesh
from xguard.grid.positions import in_degrees, unit_vectors
from xguard.plots.style import along, colours, name_of, panels, plain, when, with_units

MEMBER = "realization"
MOST_STAMPS, STAMPS_IN_A_ROW = 12, 4
SLENDER = 5  # Beyond this ratio of its sides, a map is stretched to fill its panel.
BANDS = (0.9, 0.5)
PIXELS = 400  # A mesh is drawn with this many along each side.


def mean_and_spread(field: xr.DataArray, time: Hashable, obs: xr.Dataset | None) -> Figure:
    """Draw the mean and the spread of `field` (members, y, x) or (members, time, x)."""
    mean, spread = field.mean(MEMBER, keep_attrs=True), field.std(MEMBER, ddof=1)
    shape, size = ((2, 1), (9, 2.6)) if field[time].ndim else ((1, 2), (6, 3.8))
    figure, axes = panels(*shape, size, **_projection(field))
    styles = colours(mean), {"cmap": "magma_r", "vmin": 0}
    for axis, name, values, style in zip(
        axes.flat, ("mean", "spread"), (mean, spread), styles, strict=True
    ):
        mesh = _draw(axis, values, time, style, obs)
        figure.colorbar(mesh, label=with_units(name_of(field), field), shrink=0.85)
        axis.set_title(f"Ensemble {name}" + _at(field[time]), loc="left")
    return figure


def stamps(field: xr.DataArray, time: Hashable, obs: xr.Dataset | None) -> Figure:
    field = field.isel({MEMBER: slice(MOST_STAMPS)})
    count, style = field.sizes[MEMBER], colours(field)
    shape = -(-count // STAMPS_IN_A_ROW), min(count, STAMPS_IN_A_ROW)
    figure, axes = panels(*shape, (3, 2.2), sharex=True, sharey=True, **_projection(field))
    axes, spare = axes.flat[:count], axes.flat[count:]
    for axis in spare:  # An empty map would stretch the shared limits over the globe.
        axis.remove()
    for axis, member in zip(axes, field.transpose(MEMBER, ...), strict=True):
        mesh = _draw(axis, member, time, style, obs)
        axis.set_title(
            f"member {member[MEMBER].item()}", loc="left", fontsize="medium", parse_math=False
        )
        axis.label_outer()
    figure.colorbar(mesh, ax=axes, label=with_units(name_of(field), field), shrink=0.8)
    figure.suptitle(name_of(field) + _at(field[time]))
    return figure


def exceedance(
    field: xr.DataArray, time: Hashable, obs: xr.Dataset | None, limit: float, written: object
) -> Figure:
    """Draw the share of members above `limit`, which the user has `written` so."""
    share = (field > limit).mean(MEMBER).where(field.notnull().all(MEMBER))
    text = plain(written) if isinstance(written, str) else with_units(f"{limit:g}", field)
    title = f"Probability of {name_of(field)} above {text}"
    if share.dims == field[time].dims:
        figure, ((axis,),) = panels(1, 1, (8, 3))
        axis.plot(along(axis, field[time]), share, marker=".")
        axis.set(ylim=(-0.02, 1.02), ylabel="probability")
        axis.set_title(title, loc="left")
        return figure
    style = {
        "cmap": colormaps["Blues"].resampled(10).with_extremes(bad="0.85"),
        "vmin": 0,
        "vmax": 1,
    }
    return _one_panel(share, time, style, obs, title, "probability")


def increments(field: xr.DataArray, time: Hashable, obs: xr.Dataset | None) -> Figure:
    """Draw the mean of `field`, which holds the members less their background."""
    mean = field.mean(MEMBER)
    size = float(abs(mean).quantile(0.998)) or 1.0
    style = {"cmap": "RdBu_r", "vmin": -size, "vmax": size}
    return _one_panel(mean, time, style, obs, "Increment", with_units(name_of(field), field))


def _one_panel(
    field: xr.DataArray,
    time: Hashable,
    style: dict[str, Any],
    obs: xr.Dataset | None,
    title: str,
    label: str,
) -> Figure:
    figure, ((axis,),) = panels(
        1, 1, (9, 3) if field[time].ndim else (7, 4.6), **_projection(field)
    )
    figure.colorbar(_draw(axis, field, time, style, obs), label=label, shrink=0.85)
    axis.set_title(title + _at(field[time]), loc="left")
    return figure


def fan(field: xr.DataArray, time: Hashable, reference: xr.DataArray | None) -> Figure:
    """Draw a fan chart of `field` (members, time)."""
    figure, ((axis,),) = panels(1, 1, (8, 3.6))
    times = along(axis, field[time])
    for band in BANDS:
        edges = field.quantile([(1 - band) / 2, (1 + band) / 2], MEMBER).values
        axis.fill_between(
            times,
            *edges,
            color="C0",
            alpha=0.65 - band / 2,
            linewidth=0,
            label=f"{band:.0%} of members",
        )
    axis.plot(
        times, field.median(MEMBER), color="C0", marker="o" * (len(times) == 1), label="median"
    )
    if reference is not None:
        axis.plot(times, reference, "k.", label="reference")
    place = (
        with_units(f"{name_of(c)} {c.item():g}", c)
        for c in field.coords.values()
        if not c.ndim and c.dtype.kind in "fi"
    )
    axis.set(ylabel=with_units(name_of(field), field))
    axis.set_title(", ".join(place), loc="left")
    axis.legend(frameon=False)
    return figure


def _at(time: xr.DataArray) -> str:
    return "" if time.ndim or time.isnull() else f", {when(time)}"


def _rasterised(field: xr.DataArray, positions: Any) -> xr.DataArray:
    """Give each pixel of a map the value of the mesh's cell that covers it."""
    mesh, (lat, lon) = Mesh(unit_vectors(*positions)), positions
    # The map is cut at the widest gap between the cells' longitudes.
    ascending = np.unique(lon % 360)
    west = ascending[np.diff(ascending, prepend=ascending[-1] - 360).argmax()]
    lon = (lon - west) % 360 + (west + 180) % 360 - 180
    sides = {
        name: np.linspace(own.min(), own.max(), PIXELS)
        for name, own in (("lat", lat), ("lon", lon))
    }
    points = unit_vectors(*np.meshgrid(*sides.values(), indexing="ij")).reshape(-1, 3)
    values = np.where(mesh.covers(points), field.values[mesh.tree.query(points)[1]], np.nan)
    scalars = {name: own for name, own in field.coords.items() if not own.ndim}
    return xr.DataArray(values.reshape(PIXELS, -1), sides | scalars, tuple(sides))


def _geographic(field: xr.DataArray) -> list[xr.DataArray] | None:
    """Return the longitude and the latitude, if `field` is a map of them."""
    names = [find(field.to_dataset(name="field"), role) for role in ("longitude", "latitude")]
    dims = set() if None in names else {dim for name in names for dim in field[name].dims}
    if not dims or (len(dims) == 1 and not is_mesh(field.coords.to_dataset(), *dims)):
        return None
    return [in_degrees(field[name]) for name in names]


def _projection(field: xr.DataArray) -> dict[str, Any]:
    """Use cartopy's projection if it has coastlines on disk. Drawing must not download any."""
    try:
        import cartopy
    except ImportError:
        return {}
    file = Path("shapefiles", "natural_earth", "physical", "ne_110m_coastline.shp")
    folders = (Path(cartopy.config[key]) for key in ("pre_existing_data_dir", "data_dir"))
    if not (place := _geographic(field)) or not any((folder / file).exists() for folder in folders):
        return {}
    centre = float(np.angle(np.exp(1j * np.radians(place[0].values)).mean(), deg=True))
    centre = (
        centre if place[0].dims == place[1].dims[:1] else float(_unwrapped(place[0].values).mean())
    )
    return {"subplot_kw": {"projection": cartopy.crs.PlateCarree(centre)}}


def _unwrapped(longitudes: np.ndarray) -> np.ndarray:
    for axis in range(longitudes.ndim):
        longitudes = np.unwrap(longitudes, period=360, axis=axis)
    return longitudes


def _draw(
    axis: Any, field: xr.DataArray, time: Hashable, style: dict[str, Any], obs: xr.Dataset | None
) -> Any:
    if field.ndim == 1:
        field = _rasterised(field, positions_along(field.coords.to_dataset(), field.dims[0]))
    place, options = _geographic(field), {}
    if place and place[0].ndim == 1:
        field = field.transpose(place[1].dims[0], place[0].dims[0])
    elif field[time].ndim:
        field = field.transpose(..., *field[time].dims)
    across, up = place or [
        field[time] if dim in field[time].dims else field[dim] for dim in field.dims[::-1]
    ]
    if place and place[0].ndim == 2:
        across, up = (part.transpose(*field.dims) for part in place)
    x, y = along(axis, across), along(axis, up, "y")
    x = _unwrapped(x) if place else x
    if hasattr(axis, "coastlines"):
        from cartopy.crs import PlateCarree

        options["transform"] = PlateCarree()
        axis.coastlines("110m", linewidth=0.6)
        cell = axis.get_subplotspec()
        outer = ["left"] * cell.is_first_col() + ["bottom"] * cell.is_last_row()
        axis.gridlines(draw_labels=outer, linewidth=0)
        if not 1 / SLENDER < np.ptp(x) / np.ptp(y) < SLENDER:
            axis.set_aspect("auto")
    mesh = axis.pcolormesh(x, y, field.values, **style, **options)
    names = ("lon", "lat") if place else ("time" if across.name == time else across.name, up.name)
    if obs is not None and set(names) <= set(obs.variables):
        seen = np.unique(np.rec.fromarrays([obs[name].values for name in names]))
        east = (seen["f0"] - x.min()) % 360 + x.min() if place else seen["f0"]
        # Fixing the limits keeps stations off the grid out of the picture.
        axis.set(xlim=axis.get_xlim(), ylim=axis.get_ylim())
        axis.scatter(
            east, seen["f1"], s=6, color="black", edgecolors="white", linewidths=0.3, **options
        )
    return mesh
