"""Simulated records, labelled and seeded."""

from xguard.datasets.kuramoto_sivashinsky import ks

__all__ = ["ks"]
