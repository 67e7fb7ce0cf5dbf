"""Running sums for each site, so that a later call can go on learning without the old reports."""

from dataclasses import dataclass

import numpy as np
import pandas as pd


def find_sites(sites: pd.DataFrame, rows: pd.DataFrame) -> np.ndarray:
    """The position among `sites` of each of `rows`, or -1."""
    if sites.empty or rows.empty:
        return np.full(len(rows), -1)
    return pd.MultiIndex.from_frame(sites).get_indexer(
        pd.MultiIndex.from_frame(rows[sites.columns])
    )


@dataclass(frozen=True)
class Ledger:
    """`products` (sites, k, k) sums the outer products of each site's samples.

    `taught` (sites, 2) holds the first and last of their times.
    """

    sites: pd.DataFrame
    taught: np.ndarray
    products: np.ndarray

    @classmethod
    def empty(cls, like: pd.DataFrame, terms: int) -> "Ledger":
        return cls(like.iloc[:0], np.empty((0, 2), int), np.empty((0, terms, terms)))

    def find(self, rows: pd.DataFrame) -> np.ndarray:
        return find_sites(self.sites, rows)

    def where(self, keep: np.ndarray) -> "Ledger":
        sites = self.sites[keep].reset_index(drop=True)
        return Ledger(sites, self.taught[keep], self.products[keep])

    def adding(self, rows: pd.DataFrame, times: np.ndarray, samples: np.ndarray) -> "Ledger":
        """With those `samples` (rows, k) that lie outside the times that their site has had."""
        sites = pd.concat([self.sites, rows]).drop_duplicates(ignore_index=True)
        site, added, limits = find_sites(sites, rows), len(sites) - len(self.sites), np.iinfo(int)
        taught = np.concatenate([self.taught, np.tile([limits.max, limits.min], (added, 1))])
        new = (times < taught[site, 0]) | (times > taught[site, 1])
        site, samples = site[new], samples[new]
        np.minimum.at(taught[:, 0], site, times[new])
        np.maximum.at(taught[:, 1], site, times[new])
        sums = [[np.bincount(site, a * b, len(sites)) for a in samples.T] for b in samples.T]
        products = np.pad(self.products, ((0, added), (0, 0), (0, 0))) + np.transpose(sums)
        return Ledger(sites, taught, products)
