"""The ensemble square-root update, with its quality control, localisation and inflation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from xguard.assimilation import linalg
from xguard.assimilation.buddy_check import buddy_check
from xguard.assimilation.gain import (
    FEWEST_MEMBERS,
    Gain,
    SampledCovariance,
    candidate_tilings,
    tiling_of,
)
from xguard.assimilation.inflation import (
    Innovations,
    adapted_inflation,
    inflated_parameters,
    relaxation_for,
    rtps,
)
from xguard.assimilation.likelihood import Likelihood
from xguard.assimilation.linalg import ProjectedCovariance
from xguard.assimilation.localisation import best, chosen, time_localisation, tune
from xguard.assimilation.model_error import noise_evidence, noise_multiple
from xguard.assimilation.noise import Noise, Purpose, centred
from xguard.assimilation.nonlinear import linearised
from xguard.assimilation.observation_error import (
    differenced,
    estimate_errors,
    likely_variance,
    remembered,
)
from xguard.assimilation.reduced_rank import ProjectedModes, ReducedRankFilter
from xguard.assimilation.state import AdaptiveState, State
from xguard.assimilation.tuning import SELF_TUNING, EnsembleFilter
from xguard.grid.neighbourhoods import neighbourhoods
from xguard.grid.tiling import Tiling
from xguard.priors.base import NoiseBelief, Prior
from xguard.priors.covariance import Covariance

LEAST_LOOSE = 0.1  # Below this linearity, localisation in time could change too little to matter.
DRIFT_RETENTION = 0.95  # Each update keeps this share of the earlier increments.


@dataclass(frozen=True)
class SquareRootUpdate:
    """Conditions an ensemble on y = A (forecast + q) + e, with q ~ N(0, `covariance`).

    `frames` (members, state) run from the oldest that may change to the members' forecasts, which
    are valid at `time`. Call `prepared` first, and then the update itself. With a `belief`, q has a
    multiple of that covariance, which the update learns.
    """

    prior: Prior
    frames: Sequence[Tensor]
    covariance: Covariance
    time: int
    noise: Noise
    fixed: EnsembleFilter = SELF_TUNING
    belief: NoiseBelief | None = None

    def multiple(self, adaptive: AdaptiveState) -> float:
        return noise_multiple(self.belief, adaptive.noise_evidence) if self.belief else 1.0

    @property
    def tilings(self) -> list[Tiling]:
        geometry, length = self.prior.geometry, self.fixed.localisation
        return candidate_tilings(geometry) if length is None else [tiling_of(geometry, length)]

    def reached(self, likelihood: Likelihood) -> Tensor:
        """Stack the frames that A acts on as (members, frames, state), from the forecast back."""
        return torch.stack(list(self.frames[::-1][: likelihood.size // self.covariance.size]), 1)

    def prepared(
        self, likelihood: Likelihood, state: State
    ) -> tuple[Likelihood, Likelihood, State]:
        """Reject gross errors, estimate unknown variances, and remove serial correlation.

        Returns the likelihood that is left, its linearisation, and the state with what was learned.
        """
        if self.belief:
            covariance = self.covariance.times(self.multiple(state.adaptive))
            return replace(self, covariance=covariance, belief=None).prepared(likelihood, state)
        forecast, linear = self.reached(likelihood), likelihood
        if likelihood.nonlinear:
            samples = forecast.clone()
            samples[:, 0] += self.covariance.sample(self.noise.at(self.time, Purpose.LINEARISATION))
            linear = linearised(likelihood, samples.flatten(1))
        innovation, provenance = linear.values - linear(forecast.flatten(1)), likelihood.provenance

        kept, state = self._quality_controlled(linear, innovation, state)
        if not bool(kept.all()):
            likelihood, linear = likelihood.where(kept), linear.where(kept)
        linear, state = self._with_errors(linear, state)
        likelihood = likelihood.with_errors_of(linear)

        if provenance:
            unknown = torch.full_like(innovation[0], torch.nan)
            variance = unknown.masked_scatter(kept, linear.variance)
            sizes = innovation.mean(0) * provenance.unit, variance * provenance.unit**2
            rows = torch.stack([provenance.number, *sizes, ~kept], 1)[provenance.number >= 0]
            state = replace(state, diagnostics=(*state.diagnostics, rows.cpu()))
        earlier = state.adaptive.last_reports, self.time, self.covariance.size
        state = state.adapted(last_reports=remembered(likelihood, self.time))
        likelihood, linear = differenced(likelihood, *earlier), differenced(linear, *earlier)
        if not linalg.is_direct(linear):
            geometry = self.prior.geometry
            local = neighbourhoods(geometry.points[linear.cells(geometry.cells)])
            likelihood, linear = (
                replace(own, neighbourhoods=local) for own in (likelihood, linear)
            )
        return likelihood, linear, state

    def _quality_controlled(
        self, linear: Likelihood, innovation: Tensor, state: State
    ) -> tuple[Tensor, State]:
        """Return which observations pass the buddy check."""
        if not (linear.provenance and bool(linear.provenance.tolerance.isfinite().any())):
            return torch.ones_like(linear.unknown, dtype=torch.bool), state
        adaptive, own = state.adaptive, ProjectedCovariance(linear, self.covariance)
        rejected, recent = buddy_check(
            replace(linear, variance=likely_variance(linear, adaptive.error_evidence)),
            innovation.mean(0),
            innovation.var(0, correction=0) + own.own_variance_bound(),
            self.prior.covariance,
            adaptive.recent_innovations,
        )
        return ~rejected, state.adapted(recent_innovations=recent)

    def _with_errors(self, linear: Likelihood, state: State) -> tuple[Likelihood, State]:
        """Estimate the error variances that are unknown."""
        if not bool((linear.unknown >= 0).any()):
            return linear, state
        forecast, adaptive = self.reached(linear), state.adaptive

        def expected_of(some: Likelihood) -> Tensor:
            noise = ProjectedCovariance(some, self.covariance).matrix
            if len(forecast) == 1:
                return noise
            localisation = chosen(adaptive, self.tilings, self.prior.geometry)
            return noise + SampledCovariance(some, forecast, localisation).matrix

        linear, evidence = estimate_errors(
            linear, forecast.flatten(1), expected_of, adaptive.error_evidence
        )
        return linear, state.adapted(error_evidence=evidence)

    def _with_parameters(
        self, frames: list[Tensor], adaptive: AdaptiveState
    ) -> tuple[list[Tensor], AdaptiveState]:
        """Give each parameter one value for each member, and keep its spread honest."""
        frames, channels = (
            list(map(self.prior.tied, frames)),
            torch.tensor(self.prior.parameter_channels),
        )
        fields = frames[-1].view(-1, *self.prior.geometry.active.shape)
        values, estimates = inflated_parameters(
            fields[:, channels, 0], adaptive.parameter_estimates
        )
        fields[:, channels] = values[..., None]
        return frames, replace(adaptive, parameter_estimates=estimates)

    def __call__(
        self,
        likelihood: Likelihood,
        shape: ProjectedCovariance,
        reduced: ReducedRankFilter | None,
        adaptive: AdaptiveState,
        step_noise: Tensor | None = None,
    ) -> tuple[list[Tensor], AdaptiveState]:
        """Return the updated `frames`, and what the filter has then learned.

        `shape` is A `covariance` Aᵀ. `reduced`, if any, has been forecast to this step. Members
        that differ may bring their draws of q as `step_noise`. Those are then updated by the same
        solve, and added to the forecast.
        """
        forecast, noise = self.reached(likelihood), shape.times(self.multiple(adaptive))
        members, innovation = len(forecast), likelihood.values - likelihood(forecast.flatten(1))
        modes = ProjectedModes(likelihood, reduced) if reduced else None
        spread = innovation.var(0, correction=int(members > 1))

        def tempered(noise: ProjectedCovariance) -> tuple[ProjectedCovariance, Innovations]:
            seen = Innovations(
                innovation.mean(0), likelihood.values.mean(0), spread, noise.variance_bound()
            )
            wild = bool(seen.surplus.any())
            return noise.with_variance(likelihood.variance + seen.surplus) if wild else noise, seen

        noise, innovations = tempered(noise)
        prior, share = self.prior, 0.0
        differ, enough = not bool((forecast == forecast[0]).all()), members >= FEWEST_MEMBERS
        if differ and enough:
            normal = self.noise.at(self.time, Purpose.LOCALISATION)
            # Frames that follow from each other almost exactly must all move together.
            loose = self.frames if prior.linearity > LEAST_LOOSE else ()
            adaptive = tune(
                adaptive,
                likelihood,
                forecast,
                noise,
                prior.geometry,
                self.tilings,
                modes,
                normal,
                loose,
            )
            share = modes.shares[best(adaptive.blend)] if modes else 1.0
        localisation = chosen(adaptive, self.tilings, prior.geometry)
        gain = Gain.of(likelihood, forecast, noise, localisation, modes, share)
        if self.belief and self.belief.width:
            evidence = noise_evidence(
                self.belief, adaptive.noise_evidence, innovation.mean(0), shape, gain.terms[1:]
            )
            adaptive = replace(adaptive, noise_evidence=evidence)
            noise, innovations = tempered(shape.times(self.multiple(adaptive)))
        # Noise that adapts grows until it finds a lost state. Other runs need the climate for that.
        # The tests assume light tails, and showers soon forget a wrong start anyway.
        watched = prior.has_climate and not (
            prior.intermittent or (self.belief and self.belief.width)
        )
        if enough:
            inflation = adapted_inflation(adaptive.inflation, innovations, members)
            monitor = adaptive.monitor.after(innovations) if watched else adaptive.monitor
            adaptive = replace(adaptive, inflation=inflation, monitor=monitor)

        if reduced:
            # That filter knows only the usual Q, and not how the state of the day changes it.
            usual = noise
            if self.covariance.levels is not prior.covariance.levels:
                usual = ProjectedCovariance(
                    noise.likelihood, prior.covariance.times(noise.covariance.multiple)
                )
            adaptive = replace(adaptive, reduced_covariance=reduced.analysis(modes, usual))
        if not (differ and (enough or reduced)):
            return list(self.frames), adaptive

        gain = replace(gain, noise=noise)
        normal = self.noise.at(self.time, Purpose.UPDATE)
        if step_noise is None:
            weights = gain.weights(innovation, normal)
        else:
            step_noise = step_noise * self.multiple(adaptive) ** 0.5
            errors = noise.likelihood.errors(centred(normal))
            weights = linalg.solve(gain.terms, innovation + errors - noise.likelihood(step_noise))
        in_time = time_localisation(adaptive, members, prior)
        increments = gain.increments(weights, self.frames, in_time)
        # Only the ensemble's part of the gain has sampling error to make up for.
        relaxation = share * relaxation_for(adaptive.inflation, members)
        relaxation = relaxation if self.fixed.inflation is None else self.fixed.inflation
        pairs = zip(self.frames, increments, strict=True)
        updated = [rtps(frame, frame + increment, relaxation) for frame, increment in pairs]
        if self.prior.parameter_channels:
            updated, adaptive = self._with_parameters(updated, adaptive)

        # A noisy system forgets its errors by itself, so the watch relaxes as linearity grows.
        if vigilance := watched * (1 - prior.linearity):
            monitor = adaptive.monitor.watching(vigilance * updated[-1])
            drift = increments[-1].mean(0)
            if adaptive.drift is not None:
                pattern = noise.likelihood(adaptive.drift[None])[0]
                variance = innovations.variance + innovations.surplus
                monitor = monitor.following(innovations.mean, pattern, variance, vigilance)
                drift = drift + DRIFT_RETENTION * adaptive.drift
            adaptive = replace(adaptive, monitor=monitor, drift=drift)
        if step_noise is not None:
            updated[-1] = updated[-1] + step_noise + noise.cross_covariance(weights)
        return updated, replace(adaptive, updates=adaptive.updates + 1)
