"""The autoregressive samplers of GUARD (Bergamin et al., 2024): H frames from the last C."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from xguard.arguments import instance_of, one_of, positive_number, whole_number
from xguard.assimilation.noise import Noise, Purpose
from xguard.assimilation.state import State, Step
from xguard.guard.reconstruction_guidance import Guidance, Targets
from xguard.guard.solver import Solver
from xguard.guard.window_method import (
    WINDOW_METHODS,
    WindowMethod,
    denoise_frames,
    unless_diverged,
    window_phase,
)
from xguard.priors.base import Prior


@dataclass(frozen=True, repr=False)
class _Autoregressive(WindowMethod):
    horizon: int | None = None
    history: int | None = None
    guidance: Guidance = Guidance()  # noqa: RUF009  (frozen)
    solver: Solver = Solver()  # noqa: RUF009

    def __post_init__(self) -> None:
        self.check("horizon", whole_number, 1)
        self.check("history", whole_number, 1)
        self.check("guidance", instance_of, Guidance)
        self.check("solver", instance_of, Solver)

    @property
    def stride(self) -> int:
        assert self.horizon is not None
        return self.horizon

    def context(self, prior: Prior) -> int:
        assert self.history is not None
        return self.history

    def _within(self, window: int, usual_horizon: int) -> Self:
        """Settle H and C, so that the one that was not given fills the window."""
        horizon = self.horizon or (max(1, window - self.history) if self.history else usual_horizon)
        history = self.history or max(1, window - horizon)
        if horizon + history > window:
            raise ValueError(
                f"horizon={horizon} and history={history} need {horizon + history} frames, but "
                f"the model's window has {window}. Give at most {window - 1} for either and "
                f"{window} together, or fit with a larger Architecture(window=)."
            )
        return replace(self, horizon=horizon, history=history)


@WINDOW_METHODS.register("guard")
@dataclass(frozen=True, repr=False)
class Guard(_Autoregressive):
    """The joint model of a window, guided towards its history and its observations.

    Members are independent, and their spread is not calibrated.

    Args:
        horizon: H, the frames made at a time. By default 1 to forecast, and a third of the
            model's window to assimilate.
        history: C, the frames that they are conditioned on. By default the rest of the window.
        resample: Whether a window that holds observations also replaces its history.
    """

    resample: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check("resample", one_of, (True, False))

    def settled(self, window: int, *, assimilating: bool) -> Self:
        method = self._within(window, max(1, window // 3) if assimilating else 1)
        return replace(method, resample=self.resample and assimilating)

    @property
    def lag(self) -> int:
        return self.resample * (self.history or 0)

    def sample(self, prior: Prior, state: State, steps: Sequence[Step], noise: Noise) -> State:
        known = self.context(prior)
        length, phase = known + self.stride, window_phase(prior, steps[0], -known)

        def denoiser(noisy: Tensor, sigma: float) -> Tensor:
            return denoise_frames(prior, noisy, [sigma] * length, phase)

        targets = Targets(state.history, self.guidance.history_error, steps)
        window = self.solver.sample(
            self.guidance.apply(denoiser, targets),
            length,
            prior.geometry.active.flatten(),
            noise.at(steps[0].time, Purpose.TRANSITION),
        )
        if self.resample and targets.observed:
            revised = min(known, len(state.frames))
            frames = window[:, known - revised : known].unbind(1)
            settled = state.frames[: len(state.frames) - revised]
            state = replace(state, history=window[:, :known], frames=(*settled, *frames))
        return state.extended(unless_diverged(window)[:, known : known + len(steps)])


@WINDOW_METHODS.register("amortised")
@dataclass(frozen=True, repr=False)
class Amortised(_Autoregressive):
    """The model of H frames that takes its history as an input. Only observations need guidance.

    Members are independent, and their spread is not calibrated.

    Args:
        horizon: H, the frames made at a time. By default the rest of the model's window.
        history: C, the frames that they are conditioned on; 2 if `horizon` is not given either.
        history_noise: The noise that the model takes the history to carry, in standard deviations
            of the climate. The paper tries 0 and 0.01.
    """

    history_noise: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check("history_noise", positive_number, or_zero=True)

    def settled(self, window: int, *, assimilating: bool) -> Self:
        return self._within(window, max(1, window - 2))

    def sample(self, prior: Prior, state: State, steps: Sequence[Step], noise: Noise) -> State:
        known = self.context(prior)
        phase = window_phase(prior, steps[0], -known)

        def denoiser(noisy: Tensor, sigma: float) -> Tensor:
            levels = [self.history_noise] * known + [sigma] * self.stride
            window = torch.cat([state.history, noisy], 1)
            return denoise_frames(prior, window, levels, phase)[:, known:]

        new = self.solver.sample(
            self.guidance.apply(denoiser, Targets(state.history[:, :0], 0, steps)),
            self.stride,
            prior.geometry.active.flatten(),
            noise.at(steps[0].time, Purpose.TRANSITION),
        )
        return state.extended(unless_diverged(new)[:, : len(steps)])
