"""Running sums for each site, so that a later call can go on learning without the old reports."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

PATIENCE = 30  # steps for which a site with too few reports is kept
MOST_NEW = 50_000  # sites with a single report in a call; more are a swath, and will not return


def find_sites(sites: pd.DataFrame, rows: pd.DataFrame) -> np.ndarray:
    """The position among `sites` of each of `rows`, or -1. Equal rows share a `site` number."""
    if sites.empty or rows.empty:
        return np.full(len(rows), -1)
    codes, firsts = distinct(rows)
    wanted = pd.MultiIndex.from_frame(plain(rows.iloc[firsts][sites.columns]))
    return pd.MultiIndex.from_frame(sites).get_indexer(wanted)[codes]


def plain(sites: pd.DataFrame) -> pd.DataFrame:
    """In the types that a file gives back."""
    types = {name: str if name in ("quantity", "station") else float for name in sites}
    return sites.astype(types).reset_index(drop=True)


def distinct(rows: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """A number for each row's site, and a row of each."""
    codes, unique = pd.factorize(rows["site"].to_numpy())
    firsts = np.empty(len(unique), int)
    firsts[codes] = np.arange(len(rows))
    return codes, firsts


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
        return cls(plain(like.iloc[:0]), np.empty((0, 2), int), np.empty((0, terms, terms)))

    def find(self, rows: pd.DataFrame) -> np.ndarray:
        return find_sites(self.sites, rows)

    def where(self, keep: np.ndarray) -> "Ledger":
        sites = self.sites[keep].reset_index(drop=True)
        return Ledger(sites, self.taught[keep], self.products[keep])

    def pruned(self, fewest: int) -> "Ledger":
        """A ship is a new site with each report, which would otherwise be kept for ever."""
        last, pooled = self.taught[:, 1], self.sites["row"].to_numpy() < 0
        recent = last >= last.max(initial=np.iinfo(int).min + PATIENCE) - PATIENCE
        return self.where((self.products[:, 0, 0] >= fewest) | recent | pooled)

    def adding(self, rows: pd.DataFrame, times: np.ndarray, samples: np.ndarray) -> "Ledger":
        """With those `samples` (rows, k) that lie outside the times that their site has had."""
        codes, firsts = distinct(rows)
        if (single := np.bincount(codes) == 1).sum() > MOST_NEW:
            again = ~single[codes]
            return self.adding(rows[again], times[again], samples[again])
        new = plain(rows.iloc[firsts][self.sites.columns])
        sites = pd.concat([self.sites, new]).drop_duplicates(ignore_index=True)
        site, added, limits = find_sites(sites, rows), len(sites) - len(self.sites), np.iinfo(int)
        taught = np.concatenate([self.taught, np.tile([limits.max, limits.min], (added, 1))])
        fresh = (times < taught[site, 0]) | (times > taught[site, 1])
        site, samples = site[fresh], samples[fresh]
        np.minimum.at(taught[:, 0], site, times[fresh])
        np.maximum.at(taught[:, 1], site, times[fresh])
        sums = [[np.bincount(site, a * b, len(sites)) for a in samples.T] for b in samples.T]
        products = np.pad(self.products, ((0, added), (0, 0), (0, 0))) + np.transpose(sums)
        return Ledger(sites, taught, products)
