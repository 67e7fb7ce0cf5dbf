"""Running sums for each site, so that a later call can go on learning without the old reports."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

WAITING_STEPS = 30  # A site with too few reports is kept for this many steps.
# More sites than this with a single report in a call are a swath, and will not return.
MOST_NEW = 50_000


def find_sites(sites: pd.DataFrame, rows: pd.DataFrame) -> np.ndarray:
    """Find each of `rows` among `sites`, or give -1. Equal rows share a `site` number."""
    if sites.empty or rows.empty:
        return np.full(len(rows), -1)
    codes, firsts = distinct(rows)
    wanted = pd.MultiIndex.from_frame(site_keys(rows.iloc[firsts][sites.columns]))
    return pd.MultiIndex.from_frame(sites).get_indexer(wanted)[codes]


def site_keys(sites: pd.DataFrame) -> pd.DataFrame:
    """Convert the columns that name sites to the types that a file gives back."""
    types = {name: str if name in ("quantity", "station") else float for name in sites}
    return sites.astype(types).reset_index(drop=True)


def distinct(rows: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Return a number for each row's site, and one row of each site."""
    codes, unique = pd.factorize(rows["site"].to_numpy())
    firsts = np.empty(len(unique), int)
    firsts[codes] = np.arange(len(rows))
    return codes, firsts


@dataclass(frozen=True)
class SufficientStatistics:
    """The sums `products` (sites, k, k) of the outer products of each site's samples.

    `span` (sites, 2) holds the first and last of their times.
    """

    sites: pd.DataFrame
    span: np.ndarray
    products: np.ndarray

    @classmethod
    def empty(cls, like: pd.DataFrame, terms: int) -> SufficientStatistics:
        return cls(site_keys(like.iloc[:0]), np.empty((0, 2), int), np.empty((0, terms, terms)))

    def find(self, rows: pd.DataFrame) -> np.ndarray:
        return find_sites(self.sites, rows)

    def where(self, keep: np.ndarray) -> SufficientStatistics:
        sites = self.sites[keep].reset_index(drop=True)
        return SufficientStatistics(sites, self.span[keep], self.products[keep])

    def covers(self, rows: pd.DataFrame, times: np.ndarray) -> np.ndarray:
        """Return whether each row's time lies in the span that its site has had."""
        first, last = np.append(self.span, [[1, 0]], 0)[self.find(rows)].T
        return (first <= times) & (times <= last)

    def less(self, weights: np.ndarray) -> SufficientStatistics:
        """Take `weights` (sites, k - 1) times each sample's first terms out of its last."""
        change = np.tile(np.eye(self.products.shape[1]), (len(weights), 1, 1))
        change[:, -1, :-1] = -weights
        return replace(self, products=change @ self.products @ change.mT)

    def __add__(self, other: SufficientStatistics) -> SufficientStatistics:
        if other.sites.empty or self.sites.empty:
            return self if other.sites.empty else other
        both = pd.concat([self.sites, other.sites], ignore_index=True)
        site = both.groupby(list(both), sort=False).ngroup().to_numpy()
        products = np.zeros((site.max() + 1, *self.products.shape[1:]))
        np.add.at(products, site, np.concatenate([self.products, other.products]))
        span = (
            pd.DataFrame(np.concatenate([self.span, other.span]))
            .groupby(site)
            .agg({0: "min", 1: "max"})
        )
        return SufficientStatistics(
            both.drop_duplicates(ignore_index=True), span.to_numpy(), products
        )

    def pruned(self, fewest: int) -> SufficientStatistics:
        """Forget old sites with few reports, since a ship is a new site with each report."""
        last, pooled = self.span[:, 1], self.sites["row"].to_numpy() < 0
        recent = last >= last.max(initial=np.iinfo(int).min + WAITING_STEPS) - WAITING_STEPS
        return self.where((self.products[:, 0, 0] >= fewest) | recent | pooled)

    def adding(
        self, rows: pd.DataFrame, times: np.ndarray, samples: np.ndarray
    ) -> SufficientStatistics:
        """Add those `samples` (rows, k) that lie outside the span that their site has had."""
        codes, firsts = distinct(rows)
        if (single := np.bincount(codes) == 1).sum() > MOST_NEW:
            again = ~single[codes]
            return self.adding(rows[again], times[again], samples[again])
        new = site_keys(rows.iloc[firsts][self.sites.columns])
        sites = pd.concat([self.sites, new]).drop_duplicates(ignore_index=True)
        site, added, limits = find_sites(sites, rows), len(sites) - len(self.sites), np.iinfo(int)
        span = np.concatenate([self.span, np.tile([limits.max, limits.min], (added, 1))])
        fresh = (times < span[site, 0]) | (times > span[site, 1])
        site, samples = site[fresh], samples[fresh]
        np.minimum.at(span[:, 0], site, times[fresh])
        np.maximum.at(span[:, 1], site, times[fresh])
        sums = [[np.bincount(site, a * b, len(sites)) for a in samples.T] for b in samples.T]
        products = np.pad(self.products, ((0, added), (0, 0), (0, 0))) + np.transpose(sums)
        return SufficientStatistics(sites, span, products)
