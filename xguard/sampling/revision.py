"""One Kalman update of an ensemble, which sets its own localisation and inflation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from xguard.priors.covariance import Covariance
from xguard.priors.prior import Prior
from xguard.sampling import tuning
from xguard.sampling.companion import Companion, Projected
from xguard.sampling.conditioning import Observed
from xguard.sampling.experience import Experience
from xguard.sampling.inflation import Innovations, relaxed
from xguard.sampling.innovations import estimate_errors, likely_variance
from xguard.sampling.kalman import FEWEST_MEMBERS, Gain, candidate_tilings, ensemble_covariance
from xguard.sampling.measurement import Measurement
from xguard.sampling.method import State
from xguard.sampling.noise import Noise, Purpose
from xguard.sampling.nonlinear import linearised
from xguard.sampling.persistence import differenced, remembered
from xguard.sampling.recovery import survivors
from xguard.sampling.scrutiny import gross

DRIFT_RETENTION = 0.95  # per update


@dataclass(frozen=True)
class Revision:
    """Conditions on y = A (forecast + q) + e, with q ~ N(0, `spread`), at the step `time`.

    `frames` (members, state) run from the oldest that may change to the members' forecasts.
    """

    prior: Prior
    frames: Sequence[Tensor]
    spread: Covariance
    time: int
    noise: Noise

    def reached(self, seen: Measurement) -> Tensor:
        """The frames that `seen` measures, (members, frames, state), from the forecast back."""
        return torch.stack(list(self.frames[::-1][: seen.size // self.spread.size]), 1)

    def prepared(self, seen: Measurement, state: State) -> tuple[Measurement, Measurement, State]:
        """`seen` less gross errors and with all variances known, and its linear stand-in."""
        forecast, linear, experience = self.reached(seen), seen, state.experience
        if seen.link:
            samples = forecast.clone()
            samples[:, 0] += self.spread.sample(self.noise.at(self.time, Purpose.LINEARISATION))
            linear = linearised(seen, samples.flatten(1))
        misfit, origins = linear.values - linear(forecast.flatten(1)), seen.origins
        kept = torch.ones_like(seen.unknown, dtype=torch.bool)
        if origins and bool(origins.tolerance.isfinite().any()):
            own = Observed(linear, self.spread).own_variance_bound()
            likely = replace(linear, variance=likely_variance(linear, experience.errors))
            spread, shape = misfit.var(0, correction=0) + own, self.prior.covariance
            rejected, misses = gross(likely, misfit.mean(0), spread, shape, experience.misses)
            kept, experience = ~rejected, replace(experience, misses=misses)
        if not bool(kept.all()):
            seen, linear = seen.where(kept), linear.where(kept)
        linear, experience = self._with_errors(linear, experience)
        seen, verdicts = seen.with_errors_of(linear), state.verdicts
        if origins:
            variance = torch.full_like(misfit[0], torch.nan).masked_scatter(kept, linear.variance)
            sizes = misfit.mean(0) * origins.unit, variance * origins.unit**2
            verdict = torch.stack([origins.number, *sizes, ~kept], 1)
            verdicts = (*verdicts, verdict[origins.number >= 0].cpu())
        state = replace(state, experience=experience, verdicts=verdicts)
        state = state.knowing(reported=remembered(seen, self.time))
        earlier = experience.reported, self.time, self.spread.size
        return differenced(seen, *earlier), differenced(linear, *earlier), state

    def _with_errors(
        self, seen: Measurement, experience: Experience
    ) -> tuple[Measurement, Experience]:
        """`seen` with its unknown error variances estimated."""
        if not bool((seen.unknown >= 0).any()):
            return seen, experience
        forecast, covariances = self.reached(seen), [self.spread]
        if len(forecast) > 1:
            tiling = candidate_tilings(self.prior.geometry)[tuning.best(experience.localisation)]
            covariances.append(ensemble_covariance(forecast, tiling))
        seen, errors = estimate_errors(seen, forecast.flatten(1), covariances, experience.errors)
        return seen, replace(experience, errors=errors)

    def __call__(
        self, seen: Measurement, noise: Observed, companion: Companion | None, before: Experience
    ) -> tuple[list[Tensor], Experience]:
        """The revised frames. `noise` is `spread` as `seen`, and `companion` a forecast."""
        forecast, experience = self.reached(seen), before
        members, misfit = len(forecast), seen.values - seen(forecast.flatten(1))
        innovations = Innovations(
            misfit.mean(0) ** 2, seen.values.mean(0) ** 2, misfit.var(0), noise.variance_bound()
        )
        if members >= FEWEST_MEMBERS:
            inflation = experience.inflation.after(innovations, members)
            experience = replace(experience, inflation=inflation)
        if bool((surplus := innovations.surplus).any()):
            noise = noise.with_variance(seen.variance + surplus)
        exact = Projected(seen, companion) if companion else None
        if companion:
            experience = replace(experience, companion=companion.analysis(exact, noise))
        if bool((forecast == forecast[0]).all()):
            return list(self.frames), experience

        geometry, share, noisy = self.prior.geometry, 0.0, self.prior.nearly_linear
        if members >= FEWEST_MEMBERS:
            normal = self.noise.at(self.time, Purpose.LOCALISATION)
            # Frames that follow from each other almost exactly must all move together.
            loose = self.frames if noisy else ()
            experience = tuning.tuned(
                experience, seen, forecast, noise, geometry, exact, normal, loose
            )
            share = tuning.SHARES[tuning.best(experience.blend)] if exact else 1.0
        tiling = candidate_tilings(geometry)[tuning.best(experience.localisation)]
        gain = Gain.of(seen, forecast, noise, tiling, exact, share)
        weights = gain.weights(misfit, self.noise.at(self.time, Purpose.UPDATE))
        # Only the ensemble's part of the gain has sampling error to make up for.
        relaxation = share * experience.inflation.relaxation(members)
        changes = gain.increments(weights, self.frames, tuning.fading(experience, members))
        revised = [
            relaxed(f, f + change, relaxation)
            for f, change in zip(self.frames, changes, strict=True)
        ]
        if not noisy:  # a noisy system forgets its errors by itself
            kept = survivors(revised[-1])
            revised = [frame[kept] for frame in revised]
            inflation, drift = experience.inflation.watching(revised[-1]), changes[-1].mean(0)
            if experience.drift is not None:
                pattern = noise.measurement(experience.drift[None])[0]
                variance = innovations.forecast + innovations.noise + surplus
                inflation = inflation.following(misfit.mean(0), pattern, variance)
                drift = drift + DRIFT_RETENTION * experience.drift
            experience = replace(experience, inflation=inflation, drift=drift)
        return revised, replace(experience, updates=experience.updates + 1)
