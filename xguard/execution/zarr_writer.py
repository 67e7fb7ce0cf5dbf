"""Tasks that write their own frames to Zarr, and then the state from which to carry on."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
lazy import zarr

from xguard.assimilation.state import AdaptiveState, State
from xguard.execution.task import sample_block
from xguard.grid.output import Elements
from xguard.priors import storage


class Chain(NamedTuple):
    """Where in the result a chain of tasks begins."""

    member: int
    trajectory: int
    step: int


@dataclass(frozen=True)
class ZarrWriter:
    """Writes to the store `path`, which has (members, *cases, steps, *space) for each of `fields`.

    The folder `progress` gets a file for each chain of tasks. No two chains share a chunk.
    """

    path: Path
    progress: Path
    fields: Mapping[str, Elements]
    cases: tuple[int, ...]

    def _file(self, chain: Chain) -> Path:
        return self.progress / "{}-{}-{}.safetensors".format(*chain)

    def done(self, chain: Chain) -> int:
        """Count the frames that `chain` has written."""
        path = self._file(chain)
        return storage.read(path, "progress")[0]["done"] if path.exists() else 0

    def state(self, chain: Chain) -> State:
        _, tensors = storage.read(self._file(chain), "progress")
        arrays = {name: t.numpy() for name, t in storage.section(tensors, "experience").items()}
        frames, diagnostics = tensors["frames"].unbind(), (tensors["verdicts"],)
        return State(tensors["history"], frames, AdaptiveState.from_arrays(arrays), diagnostics)

    def write(self, chain: Chain, done: int, block: np.ndarray, state: State) -> None:
        """Write `block` (members, trajectories, steps, state), which brings the chain to `done`."""
        members = slice(chain.member, chain.member + len(block))
        steps = slice(chain.step + done - block.shape[2], chain.step + done)
        for name, elements in self.fields.items():
            array: Any = zarr.open_array(self.path, path=name, mode="r+", zarr_format=2)
            for row, values in enumerate(block.swapaxes(0, 1), chain.trajectory):
                case = map(int, np.unravel_index(row, self.cases) if self.cases else ())
                array[members, *case, steps] = elements.take(values)
        learned = state.adaptive.to_arrays().items()
        tensors = {
            "history": state.history,
            "frames": torch.stack(state.frames) if state.frames else torch.empty(0),
            "verdicts": torch.cat([torch.empty(0, 4).double(), *state.diagnostics]),
            **{f"experience.{name}": torch.tensor(array) for name, array in learned},
        }
        storage.write(self._file(chain), "progress", {"done": done}, tensors)


def store_block(
    writer: ZarrWriter, chain: Chain, done: int, *arguments: Any
) -> tuple[State, set[str]]:
    state, block, receipt = sample_block(*arguments)
    writer.write(chain, done, block, state)
    return state, receipt
