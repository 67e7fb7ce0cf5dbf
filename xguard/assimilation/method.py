"""The interface that every way of rolling a prior forward has."""

from collections.abc import Sequence
from typing import Protocol

from xguard.assimilation.noise import Noise
from xguard.assimilation.propagation import MemberExecutor
from xguard.assimilation.state import State, Step
from xguard.priors.base import Prior


class Method(Protocol):
    """A `Filter`, or one of the paper's `WindowMethod`s."""

    @property
    def stride(self) -> int:
        """The number of frames that are made at a time."""

    @property
    def lag(self) -> int:
        """How many frames back a step may revise."""

    @property
    def couples(self) -> bool:
        """Whether members depend on each other, and so must be sampled together."""

    @property
    def sequential(self) -> bool:
        """Whether it goes frame by frame, and so can take any start and any known values."""

    @property
    def mixes_times(self) -> bool:
        """Whether one batch can hold members that are at different valid times."""

    def context(self, prior: Prior) -> int:
        """Return the number of frames of history that a step needs."""

    def advance(
        self,
        prior: Prior,
        state: State,
        steps: Sequence[Step],
        noise: Noise,
        executor: MemberExecutor,
    ) -> State:
        """Add a frame for each of `steps`, of which there are at most `stride`."""
