"""A whole period in one diffusion, from the scores of its windows (Rozet and Louppe, 2023)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from xguard.arguments import instance_of, one_of, whole_number
from xguard.assimilation.noise import Noise, Purpose
from xguard.assimilation.state import State, Step
from xguard.guard.reconstruction_guidance import Guidance, Targets
from xguard.guard.solver import Denoiser, Solver
from xguard.guard.window_method import (
    WINDOW_METHODS,
    WindowMethod,
    denoise_frames,
    unless_diverged,
    window_phase,
)
from xguard.priors.base import Prior

WINDOW_VALUES = 2**18  # Windows with this many values in all pass through the network together.


@WINDOW_METHODS.register("all-at-once")
@dataclass(frozen=True, repr=False)
class AllAtOnce(WindowMethod):
    """Samples every frame together, taking the noisy sequence to be Markov of some order k.

    Members are independent, and their spread is not calibrated.

    Args:
        order: k. By default the largest that the model's window allows.
        form: "2k+1" takes each frame's score from the window centred on it. "k+1" adds the scores
            of all windows of k + 1 frames, less those of their overlaps, at twice the cost.
        history: Known frames that lead the sequence; by default two thirds of the model's window.
            With 0, it starts from the prior.
    """

    order: int | None = None
    form: Literal["2k+1", "k+1"] = "2k+1"
    history: int | None = None
    guidance: Guidance = Guidance()  # noqa: RUF009  (frozen)
    solver: Solver = Solver()  # noqa: RUF009
    stride = 2**40  # This is longer than any period.
    mixes_times = False  # Its windows have one phase for all members.

    def __post_init__(self) -> None:
        self.check("order", whole_number, 1)
        self.check("history", whole_number, 0)
        self.check("form", one_of, ("2k+1", "k+1"))
        self.check("guidance", instance_of, Guidance)
        self.check("solver", instance_of, Solver)

    def settled(self, window: int, *, assimilating: bool) -> Self:
        most = (window - 1) // 2 if self.form == "2k+1" else window - 1
        history = window - max(1, window // 3) if self.history is None else self.history
        method = replace(self, order=self.order or max(1, most), history=history)
        if method.span > window:
            raise ValueError(
                f"order={method.order} needs windows of {method.span} frames, but the model's has "
                f"{window}. Give a lower order, use form='k+1' up to order {window - 1}, or fit "
                "with a larger Architecture(window=)."
            )
        return method

    @property
    def span(self) -> int:
        """The number of frames in a window."""
        assert self.order is not None
        return (2 if self.form == "2k+1" else 1) * self.order + 1

    def context(self, prior: Prior) -> int:
        assert self.history is not None
        return self.history

    def sample(self, prior: Prior, state: State, steps: Sequence[Step], noise: Noise) -> State:
        known = self.context(prior)
        length = known + len(steps)
        phases = window_phase(prior, steps[0], torch.arange(length) - known)
        targets = Targets(state.history, self.guidance.history_error, steps)
        sequence = self.solver.sample(
            self.guidance.apply(self.denoiser(prior, phases), targets),
            length,
            prior.geometry.active.flatten(),
            noise.at(steps[0].time, Purpose.TRANSITION),
        )
        return state.extended(unless_diverged(sequence)[:, known:])

    def denoiser(self, prior: Prior, phases: Tensor) -> Denoiser:
        """Return the denoiser of a sequence, made from that of its windows.

        `phases` (frames, 2) belong to the windows that begin at its frames. A denoiser is x + σ²
        times the score, so a sum of scores whose weights add up to one for each frame is the same
        sum of denoisers.
        """
        span = min(self.span, len(phases))
        weights = torch.ones(len(phases) - span + 1, span, device=phases.device)
        if self.form == "2k+1":
            weights[1:, : span // 2] = weights[:-1, span // 2 + 1 :] = 0

        def denoise(noisy: Tensor, sigma: float) -> Tensor:
            total = _sum_of_windows(prior, noisy, sigma, phases, weights)
            if self.form == "k+1" and len(weights) > 1:
                overlaps = _sum_of_windows(
                    prior, noisy[:, 1:-1], sigma, phases[1:], weights[1:, 1:]
                )
                total = total - torch.nn.functional.pad(overlaps, (0, 0, 1, 1))
            return total

        return denoise


def _sum_of_windows(
    prior: Prior, noisy: Tensor, sigma: float, phases: Tensor, weights: Tensor
) -> Tensor:
    """Denoise every window of `noisy`, and add them up with the `weights` (windows, span)."""
    members, length, size = noisy.shape
    count, span = weights.shape
    rows = noisy.flatten(0, 1)
    first = torch.arange(count, device=noisy.device).repeat(members)
    member = torch.arange(members, device=noisy.device).repeat_interleave(count)
    index = (member * length + first)[:, None] + torch.arange(span, device=noisy.device)

    def weighted(rows: Tensor, batch: slice) -> Tensor:
        estimate = denoise_frames(prior, rows[index[batch]], [sigma] * span, phases[first[batch]])
        return (estimate * weights[first[batch], :, None]).flatten(0, 1)

    most, total = max(1, WINDOW_VALUES // (prior.window * size)), torch.zeros_like(rows)
    for batch in (slice(start, start + most) for start in range(0, len(index), most)):
        if len(index) > most and noisy.requires_grad:
            # Guidance then repeats each batch on its way back, and never holds more than one.
            part = checkpoint(weighted, rows, batch, use_reentrant=False, preserve_rng_state=False)
        else:
            part = weighted(rows, batch)
        total.index_put_((index[batch].flatten(),), part, accumulate=True)
    return total.view_as(noisy)
