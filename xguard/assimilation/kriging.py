"""Conditional simulation of a field from scattered observations, with no gridded record.

The observations are y(s, t) = Σ_k c_k(s) φ_k(t) + a(s, t), where the φ_k are a constant and the
cycles of the year and the day. The fields c_k and the anomaly a are Gaussian processes, each with
its own covariance. A fixed network's gaps are drawn first, in space and time. Each frame then has
the same kriging weights, and the kriging errors keep the serial correlation that the stations show.
Reports from moving places are kriged in space and time directly.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from xguard.assimilation.noise import Noise, Purpose, centred
from xguard.grid.geometry import nearest
from xguard.priors.covariance import Normal
from xguard.priors.multiscale import likeliest_weights
from xguard.priors.space_time import (
    PERSISTENCES,
    Sites,
    SpaceTime,
    fit_in_space,
    fit_in_space_and_time,
    serial_correlations,
)
from xguard.priors.vecchia import Regressions, Vecchia

NEAREST_KNOWN = 24  # Each value is regressed on this many observations, beside values drawn before.
# The anchors are given this many scattered observations, and so many near each of them.
ANCHORS, MOST_GIVEN, NEAR_ANCHOR = 512, 4096, 4
FIXED_SHARE = 0.2  # A network is fixed if its places report at this share of all steps.
FEWEST_FOR_MEAN = 8  # With fewer steps, a station's mean is not told from the weather.
FEWEST_PLACES, BUDDIES = 5, 8
CORRELATED_STEPS = 5  # About this many anomalies in a row count as one independent sample.
MARGIN = 64  # Reports more than this many steps from the period say nothing of its anomalies.
LAGS = 24  # The serial correlation of kriging errors is fitted over this many steps.
GROSS = 8.0  # A report is rejected if it lies this many standard deviations from its neighbours.


class Conditional:
    """The distribution of a field at the `wanted` sites, given its values at the `known` ones.

    A scattered few are drawn jointly, given many known values. These anchors carry the large
    scales, which a few neighbours would show only through their noise. Vecchia's regressions on
    the anchors and the known values then give the rest.
    """

    def __init__(self, kernel: SpaceTime, known: Sites, wanted: Sites) -> None:
        sites = known + wanted
        self.vecchia = Vecchia(points := kernel.positions(sites))
        order, count = self.vecchia.order, len(known)
        # In space and time, a few thousand values would be too far apart to say anything.
        share = 64 if kernel.speed else 1
        self.anchors = order[order >= count][: ANCHORS // share]
        near = nearest(
            points,
            torch.arange(count),
            self.anchors,
            min(NEAREST_KNOWN if kernel.speed else NEAR_ANCHOR, count),
        )
        self.given = torch.cat(
            [order[order < count][: MOST_GIVEN // share], near.flatten()]
        ).unique()
        root = torch.linalg.cholesky(kernel(sites[torch.cat([self.given, self.anchors])]))
        size = len(self.given)
        self.root = root[size:, size:].float()
        self.weights = torch.linalg.solve_triangular(
            root[:size, :size], root[size:, :size], upper=False, left=False
        ).float()
        seen = torch.arange(len(sites)) < count
        holes = (~seen).index_fill_(0, self.anchors, False)
        self.regressions = self.vecchia.of_holes(
            lambda rows: kernel(sites[rows]), seen, holes, NEAREST_KNOWN, ~seen
        )

    def __call__(self, values: Tensor, noise: Tensor) -> Tensor:
        """Draw (wanted, ...) given `values` (known, ...), from standard normal `noise`."""
        known, count = values.float().expand(-1, *noise.shape[1:]).flatten(1), len(values)
        table = torch.cat([known, noise.flatten(1)])
        table[self.anchors] = self.weights @ table[self.given] + self.root @ table[self.anchors]
        self.vecchia.fill(self.regressions, table, table[self.regressions.places])
        return table[count:].view(noise.shape)


def draw_fields(known: Sites, fields: Tensor, wanted: Sites, normal: Normal) -> Tensor:
    """Krige `fields` (count, known) that share a covariance, as (wanted, members, count)."""
    mean = fields.mean(1, keepdim=True)
    noise = normal(len(wanted) * len(fields)).unflatten(1, (len(wanted), -1)).transpose(0, 1)
    conditional = Conditional(fit_in_space(known, fields - mean), known, wanted)
    return conditional((fields - mean).T[:, None], noise) + mean.T.float()


@dataclass(frozen=True)
class Scattered:
    """Observations in order of time, with one `value` at most for each `place` and `step`.

    `place` is a row of `places`. `noise` is the variance of the error, or zero if it is unknown.
    """

    places: Sites
    place: Tensor
    step: Tensor
    value: Tensor
    noise: Tensor

    def where(self, keep: Tensor) -> Scattered:
        used, place = self.place[keep].unique(return_inverse=True)
        return Scattered(
            self.places[used], place, self.step[keep], self.value[keep], self.noise[keep]
        )

    def sites(self) -> Sites:
        return self.places[self.place].having(steps=self.step, noise=self.noise)


class ObservingNetwork:
    """Splits `reports` into a climate and anomalies. `cycles` gives the φ_k (steps, k) of steps.

    The climate is `common` (k,) to all places, plus each one's `own` (k, places) if they are fixed.
    """

    def __init__(self, reports: Scattered, cycles: Callable[[Tensor], Tensor]) -> None:
        self.reports, self.cycles = reports, cycles
        self.steps, self.frame = reports.step.unique(return_inverse=True)
        counts = reports.place.bincount()
        self.fixed = len(reports.value) >= FIXED_SHARE * len(self.steps) * len(counts)
        self.places = reports.places.having(noise=reports.place.bincount(reports.noise) / counts)
        design = cycles(self.steps)
        self.common = torch.linalg.lstsq(
            design[self.frame], reports.value[:, None], driver="gelsd"
        )[0][:, 0]
        self.anomaly = reports.value - (design @ self.common)[self.frame]
        self.own: Tensor | None = None
        if self.fixed:
            self.buddies = _buddies(self.places.points)
            if len(self.steps) >= FEWEST_FOR_MEAN:
                self._fit_climates(design)
            self.kernel = fit_in_space(self.places, self.frames())
        else:
            self.kernel = fit_in_space_and_time(reports.sites(), self.anomaly)

    def frames(self) -> Tensor:
        """Return the anomalies as (steps, places), with NaN for gaps."""
        frames = self.anomaly.new_full((len(self.steps), len(self.places)), torch.nan)
        return frames.index_put_((self.frame, self.reports.place), self.anomaly)

    def roughly_filled(self) -> Tensor:
        """Return the anomalies as (places, steps), with the buddies' mean in each gap."""
        frames = self.frames().T
        return frames.where(frames.isfinite(), self._among_buddies(frames))

    def _among_buddies(self, series: Tensor) -> Tensor:
        total, count = (
            F.embedding_bag(self.buddies, part.contiguous(), mode="sum")
            for part in (series.nan_to_num(), series.isfinite().double())
        )
        return (total / count).where(count > 0, series.nanmean(0))

    def _fit_climates(self, design: Tensor) -> None:
        """Fit each climate to the difference from the buddies, so that gaps do not bias it."""
        series, departure = self.frames().T, self.anomaly
        seen, count = series.isfinite().double(), design.shape[1]
        ridge = torch.tensor([1e-9] + [CORRELATED_STEPS] * (count - 1)).diag()
        gram = (seen @ (design[:, :, None] * design[:, None]).flatten(1)).view(-1, count, count)
        root, inverse = torch.linalg.cholesky(gram + ridge), torch.linalg.pinv(design)
        own = torch.cholesky_solve((series.nan_to_num() @ design)[..., None], root)[..., 0]
        for _ in range(8):
            weather = self._among_buddies(series - own @ design.T)
            weather -= weather @ inverse.T @ design.T
            local = (series - weather).nan_to_num()
            # Halving the update damps the swing between two places that are each other's buddies.
            own = (own + torch.cholesky_solve((local @ design)[..., None], root)[..., 0]) / 2
        self.own = own.T
        self.anomaly = departure - (own @ design.T)[self.reports.place, self.frame]
        scatter = (series - weather - own @ design.T).square().nanmean()
        self.own_noise = scatter * (
            CORRELATED_STEPS * (1 / seen.sum(1) - 1 / len(design))
        ).clamp_max(1)

    def outliers(self) -> Tensor:
        """Find the reports that are much farther from their neighbours than any of those is."""
        sites = self.places if self.fixed else self.reports.sites()
        values = self.roughly_filled() if self.fixed else self.anomaly[:, None]
        points = self.kernel.positions(sites)
        others = _buddies(points, NEAREST_KNOWN)
        regressions = Regressions.of(
            lambda rows: self.kernel(sites[rows]), torch.arange(len(sites)), others
        )
        size = regressions.whitened(values).abs()
        # Some stations are always farther from their neighbours, as on a summit.
        usual = (
            (size.median(1, keepdim=True).values / 0.6745).clamp_min(1)
            if self.own is not None
            else 1
        )
        rivals = F.embedding_bag(others, size, mode="max")
        gross = (size > GROSS * usual) & (size > rivals)
        return gross[self.reports.place, self.frame] if self.fixed else gross[:, 0]


def _buddies(points: Tensor, count: int = BUDDIES) -> Tensor:
    every = torch.arange(len(points))
    return nearest(points, every, every, min(count + 1, len(points)))[:, 1:]


class ErrorScale:
    """How a fixed network's kriging errors vary in size, and how long they last.

    Their variance is a mix of one, and of the squared innovations in the frame, among the nearest
    places, and among those at all times. The mix is fitted by maximum likelihood.
    """

    def __init__(self, network: ObservingNetwork, wanted: Sites) -> None:
        places, seen = network.places, network.frames().T.isfinite()
        every = torch.ones(len(places), dtype=torch.bool)
        # Unlike residuals that leave one out, innovations are independent if the model holds.
        regressions = Vecchia(network.kernel.positions(places)).among_seen(
            lambda rows: network.kernel(places[rows]), every, len(places)
        )
        innovations = regressions.whitened(network.roughly_filled())[regressions.places.argsort()]
        innovations = innovations.where(seen, torch.nan).float()
        self.steps, self.squares = network.steps, innovations.square()
        self.usual = self.squares.nanmean(1, keepdim=True)
        self.near = nearest(
            (places + wanted).points,
            torch.arange(len(places)),
            len(places) + torch.arange(len(wanted)),
            min(BUDDIES, len(places)),
        ).view(len(wanted), -1)

        some = slice(None, None, 1 + seen.numel() // 2**17)
        squares = self.squares[:, some]
        others = (squares.nansum(0) - squares) / (seen[:, some].sum(0) - 1).clamp_min(1)
        terms = self._terms(squares, network.buddies, others)[:, seen[:, some]].double()
        moments, self.mix = squares[seen[:, some]].double(), torch.full((4,), 0.25).double()
        for _ in range(50):
            variance = (self.mix @ terms).clamp_min(1e-6)
            self.mix *= (
                terms @ (moments / variance**2) / (terms @ (1 / variance))
            ).nan_to_num() ** 0.8
        self.shares = _serial_shares(innovations / self.usual.sqrt(), network.steps)

    def _terms(self, squares: Tensor, near: Tensor, frame: Tensor) -> Tensor:
        filled = squares.where(squares.isfinite(), self.usual).contiguous()
        local, lasting = (F.embedding_bag(near, own, mode="mean") for own in (filled, self.usual))
        return torch.stack(
            torch.broadcast_tensors(torch.ones(1), frame.nan_to_num(1), local, lasting)
        )

    def __call__(self, steps: Tensor) -> Tensor:
        """Return the factor on the errors' standard deviation, as (wanted, steps)."""
        frame = torch.searchsorted(self.steps, steps).clamp_max(len(self.steps) - 1)
        squares = self.squares[:, frame].where(self.steps[frame] == steps, torch.nan)
        terms = self._terms(squares, self.near, squares.nanmean(0))
        return torch.tensordot(self.mix.float(), terms, 1).sqrt()


def _serial_shares(series: Tensor, steps: Tensor) -> Tensor:
    """Split the variance of `series` (places, steps) among the PERSISTENCES."""
    lags, series = torch.arange(min(LAGS, len(steps))), series[:: 1 + series.numel() // 2**20]
    products = []
    for lag in lags.tolist():
        later = torch.searchsorted(steps, steps + lag).clamp_max(len(steps) - 1)
        products.append((series * series[:, later])[:, steps[later] == steps + lag].nanmean())
    apart = (lags[:, None] - lags).abs()
    moments = torch.stack(products).double().nan_to_num()[apart]
    first = torch.full((len(PERSISTENCES),), 0.25).double()
    shares = likeliest_weights(serial_correlations(apart)[:, None], moments[None], first)
    return (shares / shares.sum()).nan_to_num(0.25).float()


def _innovation_form(shares: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
    """Return ρ and g (steps, terms), such that the sum of x ← ρ x + g e has the serial correlation.

    That is the sum of autoregressions with these `shares` of the variance. A Kalman filter that
    observes the sum gives g, so that one normal number e serves all terms.
    """
    rho = serial_correlations(steps.diff(prepend=steps[:1] - 2**20)).T
    gains, covariance = torch.empty_like(rho), shares.double().diag()
    for gain, own in zip(gains, rho, strict=True):
        covariance = own[:, None] * covariance * own + (shares * (1 - own**2)).diag()
        gain.copy_(covariance.sum(1) / covariance.sum().sqrt())
        covariance = covariance - gain[:, None] * gain
    return rho.float(), gains.float()


class Simulation:
    """Members of the field at the `wanted` sites and the ascending `steps`, a block at a time.

    `groups` lists the cycles that share a covariance. `keys` names each step for the `noise`.
    """

    def __init__(
        self,
        network: ObservingNetwork,
        wanted: Sites,
        steps: Tensor,
        groups: list[list[int]],
        noise: Noise,
        keys: list[int],
    ) -> None:
        self.steps, self.noise, self.keys = steps, noise, keys
        self.design = network.cycles(steps).float()
        once = self._normal(keys[0], Purpose.START)
        self.climate = network.common.float().expand(1, 1, -1)
        if network.own is not None:
            known = network.places.having(noise=network.own_noise)
            lasting = self._normal(0, Purpose.PARAMETERS)
            fields = [draw_fields(known, network.own[own], wanted, lasting) for own in groups]
            self.climate = self.climate + torch.cat(fields, 2)
        self.kriging = None
        if network.fixed:
            self.anomalies = self._at_the_places(network, once)
            self.kriging = Conditional(network.kernel, network.places, wanted)
            self.scale = ErrorScale(network, wanted)
            self.innovation_form = _innovation_form(self.scale.shares, steps)
        else:
            everywhere = wanted[torch.arange(len(wanted)).repeat_interleave(len(steps))]
            everywhere = everywhere.having(steps=steps.repeat(len(wanted)))
            drawn = self._drawn(network, network.kernel, everywhere, once)
            self.anomalies = drawn.unflatten(0, (len(wanted), -1)).transpose(1, 2)

    def _normal(self, key: int, purpose: Purpose) -> Normal:
        normal = self.noise.at(key, purpose)
        return centred(normal) if len(self.noise.members) > 1 else normal

    def _drawn(
        self, network: ObservingNetwork, kernel: SpaceTime, wanted: Sites, normal: Normal
    ) -> Tensor:
        """Krige the anomalies in space and time, as (wanted, members)."""
        step = network.reports.step
        gap = (self.steps[0] - step).maximum(step - self.steps[-1]).clamp_min(0)
        near = gap <= gap.min() + MARGIN
        conditional = Conditional(kernel, network.reports.sites()[near], wanted)
        return conditional(network.anomaly[near, None], normal(len(wanted)).T)

    def _at_the_places(self, network: ObservingNetwork, normal: Normal) -> Tensor:
        """Return the network's anomalies with their gaps drawn, as (places, members, steps)."""
        frame = torch.searchsorted(network.steps, self.steps).clamp_max(len(network.steps) - 1)
        series = network.frames()[frame].T.where(network.steps[frame] == self.steps, torch.nan)
        members = series.float()[:, None].repeat(1, len(self.noise.members), 1)
        place, step = series.isnan().nonzero().T
        if len(place):
            kernel = fit_in_space_and_time(network.reports.sites(), network.anomaly)
            gaps = network.places[place].having(steps=self.steps[step])
            members[place, :, step] = self._drawn(network, kernel, gaps, normal)
        return members

    def block(self, rows: slice, errors: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Draw (members, steps, wanted) for these `rows` of the steps.

        `errors` is the state of the kriging errors that the block before returned.
        """
        anomalies = self.anomalies[..., rows]
        if self.kriging:
            scale, members = self.scale(self.steps[rows]), len(self.noise.members)
            series = torch.empty(scale.shape[1], members, len(scale))
            errors = (
                torch.zeros(len(PERSISTENCES), *series.shape[1:])
                if errors is None
                else errors.clone()
            )
            for row, own in zip(range(len(self.steps))[rows], series, strict=True):
                rho, gain = (part[row, :, None, None] for part in self.innovation_form)
                fresh = self._normal(self.keys[row], Purpose.KRIGING)(len(scale))
                torch.sum(errors.mul_(rho).addcmul_(gain, fresh), 0, out=own)
            anomalies = self.kriging(anomalies, series.mul_(scale.T[:, None]).permute(2, 1, 0))
        return (anomalies + self.climate @ self.design[rows].T).permute(1, 2, 0), errors
