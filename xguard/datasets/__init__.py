"""Simulated records, labelled and seeded, and real samples."""

from xguard.datasets.colliding_shapes import shapes
from xguard.datasets.kolmogorov_flow import kolmogorov
from xguard.datasets.kuramoto_sivashinsky import ks
from xguard.datasets.lorenz import lorenz96
from xguard.datasets.samples import fetch
from xguard.datasets.stochastic_navier_stokes import navier_stokes
from xguard.datasets.viscous_burgers import burgers

__all__ = ["burgers", "fetch", "kolmogorov", "ks", "lorenz96", "navier_stokes", "shapes"]
