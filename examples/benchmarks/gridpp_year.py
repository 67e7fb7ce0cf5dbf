"""gridpp's side of `peers.stations`. It has no build for Python 3.15, so it runs on its own.

python gridpp_year.py INPUTS.npz MEANS.npy
"""

import sys

import gridpp
import numpy as np

given = dict(np.load(sys.argv[1]))
cells, frames = gridpp.Grid(given["grid_lat"], given["grid_lon"]), []
for day, measured in enumerate(given["values"]):
    days, seen = (day + np.arange(-16, 16)) % len(given["record"]), np.isfinite(measured)
    points = gridpp.Points(given["lat"][seen], given["lon"][seen])
    members = np.moveaxis(given["record"][days], 0, -1)
    stations = measured[seen], given["errors"][seen], given["at_stations"][days][:, seen].T
    structure = gridpp.BarnesStructure(700e3)
    frames.append(
        gridpp.optimal_interpolation_ensi(cells, members, points, *stations, structure, 50)
    )
np.save(sys.argv[2], np.mean(frames, -1))
