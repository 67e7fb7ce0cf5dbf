"""The interface of a prior, and its registry."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from xguard.arguments import listed
from xguard.grid.geometry import Geometry
from xguard.priors.climatology import Climatology
from xguard.priors.covariance import Covariance, Normal
from xguard.priors.storage import Header
from xguard.registry import Registry

if TYPE_CHECKING:
    from xguard.priors.gaussian import GaussianPrior

ABSENT = 1e4
"""The noise level of a frame that is left out of a window. Its value is given as zero."""


@dataclass(frozen=True)
class NoiseBelief:
    """What is known, before any innovation, of the multiple of Q that is added to a step's mean.

    It is `usual` unless the innovations say otherwise. Its logarithm has about the standard
    deviation `width`, which is zero if it is given and infinite if nothing is known.
    """

    usual: float
    width: float


class Cases(NamedTuple):
    """Whose rows a history has: each one's `stream` of noise, and the key of the time to make."""

    streams: Sequence[int]
    times: Sequence[int]


class Conditioner(Protocol):
    """Conditions a prior's draw on the observations of its frame, which the prior never sees.

    Q is the covariance of the prior's step, and frames are (members, state).
    """

    def __call__(self, frame: Tensor, share: float) -> Tensor:
        """Turn a draw from N(m, share Q) into a draw given the observations."""

    def moment_correction(
        self, estimate: Tensor, share: float, covariance: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Return what to add to `estimate` if its true `covariance` is not share Q."""

    def as_path(self) -> ObservedPath | None:
        """Return the observations as a part of an ancestral sampler's path, if they can be one."""

    def under(self, covariance: Covariance) -> Conditioner:
        """Return the conditioner for another Q."""

    def through(
        self, decode: Callable[[Tensor], Tensor], covariance: Covariance, lost: Covariance
    ) -> Conditioner:
        """Return the conditioner of codes z with this `covariance`, if x ~ N(decode(z), `lost`)."""


class ObservedPath(Protocol):
    """Observations that a sampler feeds to its denoiser, a little at each level.

    The first two methods are a `Conditioner`'s, for the part that has not been fed yet.
    """

    def __call__(self, frame: Tensor, share: float) -> Tensor: ...

    def moment_correction(
        self, estimate: Tensor, share: float, covariance: Callable[[Tensor], Tensor]
    ) -> Tensor: ...

    def feed(self, frame: Tensor, noise: Tensor, precision: float) -> Tensor:
        """Return what to add to the made-up measurement `frame` + `noise` / √`precision`."""

    def unfed(self, change: Tensor) -> Tensor:
        """Return the part of a `change` to that measurement in which it was not replaced."""


class Prior(nn.Module, ABC):
    """A Markov process of standardised anomalies, p(x_t | x_{t-order}, ..., x_{t-1}).

    Histories are (members, order, state), oldest first. `phase` (1 or members, 2) is the time in
    years, and the fraction of the day, at the frame being made.

    To add a prior, subclass this in a file of `xguard.priors`, and decorate the class with
    `PRIORS.register(kind)`. `fit(kind)` then calls `on_base`, and model files use `header` and
    `restore`. Subclass `LearnedPrior` for one whose networks need training.
    """

    kind: str
    geometry: Geometry
    climatology: Climatology
    covariance: Covariance  # This is Q, the covariance of the next frame about its mean.
    order: int  # A step depends on this many frames.
    memory: int  # The start is forgotten after this many steps.
    window: int  # `denoise` takes this many frames.

    networks: ClassVar[Mapping[str, float]] = {}
    """The networks to train, in order, each with its share of the budget."""

    noise_belief: NoiseBelief | None = None
    """This is set if a draw is just the mean plus a sample of Q, whose size a filter may adapt."""

    drivers: Sequence[int] = ()
    """The features and the cells of any forcings that follow the time in this prior's phase."""

    has_climate = True
    """This is False if the climatology only scales the values, and no record stands behind it."""

    parameter_channels: Sequence[int] = ()
    """These channels have one value everywhere, which no step changes."""

    network_cells = 0
    """The cells on which its networks run, by which members are batched. Zero means no network."""

    @classmethod
    @abstractmethod
    def on_base(cls, base: GaussianPrior, **design: Any) -> Prior:
        """Build the prior, before any training, from the Gaussian prior of the record."""

    @abstractmethod
    def header(self) -> Header:
        """Return all that decides the samples and is not in the `state_dict`."""

    @classmethod
    @abstractmethod
    def restore(cls, header: Header, tensors: Mapping[str, Tensor], code: Any = None) -> Prior:
        """Build the prior from its `header` and `state_dict`, and any `code` of the user's."""

    @property
    def code(self) -> str:
        """Describe code that decides the samples, and that a file cannot hold. Mostly none does."""
        own = type(self)
        return "" if own in PRIORS.values() else f"{own.__module__}.{own.__qualname__}"

    def facts(self) -> dict[str, str]:
        """Return any lines of its own for a model's description."""
        return {}

    def of(self, cases: Cases) -> Prior:
        """Return the prior of these rows, if a step depends on the member or on the very time."""
        return self

    def tied(self, frames: Tensor) -> Tensor:
        """Give each parameter in `frames` (..., state) one value, after a local update."""
        return frames

    @abstractmethod
    def mean(self, history: Tensor, phase: Tensor) -> Tensor:
        """Return the mean of the next frame."""

    def moments(self, history: Tensor, phase: Tensor) -> Tensor:
        """Stack the mean and, if the spread depends on the state, the factor on Q's deviations."""
        return self.mean(history, phase)[:, None]

    @property
    def intermittent(self) -> bool:
        """Whether a frame is a Gaussian's, in which all below the `floor` stands for that bound."""
        return False

    def floor(self, phase: Tensor) -> Tensor:
        """Return the anomalies (1, state) of an intermittent prior's lower bound."""
        raise TypeError(f"this {self.kind} prior has no floor")

    @abstractmethod
    def linear(self, history: Tensor) -> Tensor:
        """Return the best linear approximation of `mean`."""

    @property
    def linearity(self) -> float:
        """How well `linear` stands in for `mean`, from 0 to 1. A filter leans on it that far."""
        return 0.0

    @property
    def tolerates_tf32(self) -> bool:
        """Whether a step's noise dwarfs the third digit of what its networks add."""
        return False

    @abstractmethod
    def draw(
        self, history: Tensor, phase: Tensor, normal: Normal, conditioner: Conditioner | None = None
    ) -> Tensor:
        """Sample the next frame, given the observations that `conditioner` stands for."""

    @abstractmethod
    def start(self, phase: Tensor, normal: Normal, last: Tensor | None = None) -> Tensor:
        """Draw a history from this season's climate, ending in `last` where that is not NaN."""

    def lasting_error(self, phase: Tensor, normal: Normal) -> Tensor | None:
        """Return what the error of the fit adds to a step. `normal` is the same at every step."""
        return None

    def kriges(self, seen: Tensor) -> bool:
        """Whether a frame in which these elements are `seen` is better filled by `kriged`."""
        return False

    def kriged(self, known: Tensor, last: Tensor, phases: Tensor, normal: Normal) -> Tensor:
        """Draw the NaN in `known` (1, state). `phases` are those of the `last` frame and of it."""
        raise TypeError(f"this {self.kind} prior does not krige")

    def follow(self, diffusion: Any, steps: int) -> Any:
        """Draw by this SDE from now on, and return its noise schedule. See `xguard.SDE`."""
        raise TypeError(f"this {self.kind} prior has no SDE")

    def denoise(self, noisy: Tensor, sigma: Tensor, phase: Tensor) -> Tensor:
        """Return E[x | x + sigma ε] for windows (members, window, state) and white noise ε.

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


PRIORS: Registry[type[Prior]] = Registry("xguard.priors")


def restore_prior(header: Header, tensors: Mapping[str, Tensor], code: Any = None) -> Prior:
    """Build the prior that a file describes. A latent one has the kind of its inner prior."""
    # Making a network draws its first weights, which must not disturb the user's random stream.
    with torch.random.fork_rng(devices=[]):
        kind = "latent" if "inner" in header else header["kind"]
        if kind not in PRIORS:
            raise ValueError(
                f"The model's prior is of the kind {kind!r}, and this xguard has {listed(PRIORS)}. "
                "Upgrade xarray-guard, or first import the code that registers that kind."
            )
        return PRIORS[kind].restore(header, tensors, code).requires_grad_(False)
