"""What every prior gives the samplers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Protocol

from torch import Tensor, nn

from xguard.priors.climatology import Climatology
from xguard.priors.covariance import Covariance, Normal
from xguard.priors.geometry import Geometry

ABSENT = 1e4
"""The noise level of a frame that is left out of a window. Its value is given as zero."""


class Guide(Protocol):
    """The observations of one frame, for a prior whose step has the covariance Q."""

    def __call__(self, frame: Tensor, share: float) -> Tensor:
        """Turn a draw from N(m, share Q) into one that is conditioned on them."""

    def tilt(self, estimate: Tensor, share: float, spread: Callable[[Tensor], Tensor]) -> Tensor:
        """What to add to a draw about `estimate`, if its true covariance multiplies as `spread`."""

    def under(self, covariance: Covariance) -> "Guide":
        """The same for another Q."""

    def through(
        self, decode: Callable[[Tensor], Tensor], covariance: Covariance, lost: Covariance
    ) -> "Guide":
        """The same for codes z with this `covariance`, where a frame is N(decode(z), `lost`)."""


class Prior(nn.Module, ABC):
    """A Markov process of standardised anomalies.

    Histories are (members, order, state), oldest first. `phase` (1, 2) is the fraction of the year
    and of the day at the frame being made.
    """

    kind: str
    geometry: Geometry
    climatology: Climatology
    covariance: Covariance  # Q, of the next frame about its mean
    order: int  # frames of history
    memory: int  # steps after which the start is forgotten
    window: int  # frames that `denoise` takes

    @abstractmethod
    def mean(self, history: Tensor, phase: Tensor) -> Tensor:
        """The mean of the next frame."""

    @abstractmethod
    def linear(self, history: Tensor) -> Tensor:
        """The best linear stand-in for `mean`."""

    @property
    @abstractmethod
    def nearly_linear(self) -> bool:
        """Whether `linear` forecasts about as well as `mean`, as in a noisy system."""

    @abstractmethod
    def draw(
        self, history: Tensor, phase: Tensor, normal: Normal, guide: Guide | None = None
    ) -> Tensor:
        """A sample of the next frame, given the observations that `guide` stands for."""

    @abstractmethod
    def start(self, phase: Tensor, normal: Normal, last: Tensor | None = None) -> Tensor:
        """A history drawn from this season's climate, ending in `last` where that is not NaN."""

    def denoise(self, noisy: Tensor, sigma: Tensor, phase: Tensor) -> Tensor:
        """E[x | x + sigma ε] for windows (members, window, state) and white noise ε.

        `sigma` (1 or members, window) is each frame's own noise level; zero means known. `phase`
        (1 or members, 2) is that of the last frame.
        """
        raise TypeError(f"this {self.kind} prior has no denoiser of windows")

    def require_window_denoiser(self) -> None:
        """Raise a ValueError, with the remedy, if `denoise` cannot be used."""
        raise ValueError(
            "This method denoises several frames together, which an interpolant or a latent prior "
            "cannot. Use the default method, or fit with kind='diffusion' and no latent=."
        )
