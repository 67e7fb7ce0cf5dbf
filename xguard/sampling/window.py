"""A prior's window denoiser, as the paper's samplers use it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from xguard.priors.prior import ABSENT, Prior
from xguard.sampling.method import Step

DIVERGED = 10  # a frame's RMS, in standard deviations of the climate


def denoise_frames(prior: Prior, noisy: Tensor, levels: list[float], phase: Tensor) -> Tensor:
    """The estimate of `noisy` (batch, frames, state), which may fill only the start of a window.

    `levels` holds each frame's σ, and `phase` is that of the end of the prior's whole window.
    """
    spare = prior.window - len(levels)
    sigma = noisy.new_tensor([levels + [ABSENT] * spare])
    window = F.pad(noisy * prior.geometry.active.flatten(), (0, 0, 0, spare))
    return prior.denoise(window, sigma, phase)[:, : len(levels)]


def window_phase(prior: Prior, step: Step, first: Tensor | int) -> Tensor:
    """The phases at the end of windows that begin `first` frames after `step`."""
    ahead = torch.as_tensor(first + prior.window - 1, device=step.phase.device)
    return step.phase + ahead.view(-1, 1) * step.pace


def unless_diverged(frames: Tensor) -> Tensor:
    """Guidance that is too strong can end on values that are finite, but absurd."""
    if not bool((frames.square().mean(-1) < DIVERGED**2).all()):
        raise FloatingPointError(
            f"The sampler diverged: a frame lies over {DIVERGED} standard deviations from the "
            "climate. Check the data for wild values or wrong units. If they are sound, give "
            "Guidance a larger gamma or a threshold, or use the default method."
        )
    return frames
