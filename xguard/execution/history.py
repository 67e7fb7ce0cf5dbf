"""The earlier frames of a result that is shorter than its model's history.

A day's analysis has one frame, and a forecast from it may need four. The members' whole history
goes to the user's cache, and the result names it in the attribute `xguard_history`.
"""

import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import torch
import xarray as xr
from dask.delayed import delayed

from xguard.assimilation.state import State
from xguard.cache import find_kept, keep
from xguard.execution.chunking import Chunking
from xguard.priors import storage
from xguard.transform import StateTransform

ATTRIBUTE = "xguard_history"


@dataclass(frozen=True)
class History:
    """Where the latest `frames` of a run's members are kept. It is light enough to send.

    Its `name` comes from what decides the run, so a lazy result or a store can have it in advance.
    """

    name: str
    header: dict[str, Any]
    frames: int

    @classmethod
    def of(
        cls, transform: StateTransform, members: np.ndarray, last: int, identity: dict[str, Any]
    ) -> History:
        gridded = transform.gridded
        header = {
            "model": transform.model.hash,
            "time": int(gridded.clock.keys(np.array([last]))[0]),
            "members": list(map(str, members)),
            "trajectories": list(map(str, gridded.trajectories)),
        }
        return cls(storage.digest(identity | header, {}), header, transform.model.prior.order)

    def named_in(self, result: xr.Dataset, variables: Sequence[Hashable]) -> xr.Dataset:
        for holder in (result, *(result[variable] for variable in variables)):
            holder.attrs[ATTRIBUTE] = self.name
        return result

    def keep(self, chunking: Chunking, states: Sequence[State]) -> None:
        """Write the anomalies in the last `states` of the run's chains to the cache."""
        chains = (state.history[:, -self.frames :] for state in states)
        batches = [
            torch.cat([next(chains) for _ in chunking.members]).unflatten(0, (-1, len(batch)))
            for batch in chunking.batches
        ]
        tensors = {"history": torch.cat(batches, 1)}
        keep(self.name, lambda path: storage.write(path, "history", self.header, tensors))

    def kept_with(self, samples: da.Array, chunking: Chunking, states: Sequence[Any]) -> da.Array:
        """Make lazy `samples` keep the history whenever they are computed."""

        def zero(*computed: State) -> np.ndarray:
            self.keep(chunking, computed)
            return np.zeros((), dtype)

        dtype = samples.dtype
        return samples + da.from_delayed(delayed(zero, pure=False)(*states), (), dtype)


def kept_history(transform: StateTransform, trajectory: int, last: int) -> np.ndarray | None:
    """Return the frames (members, frames, state) up to step `last`, if the data name them.

    They belong only to members whose frame at that step is still as it was made.
    """
    gridded = transform.gridded
    name = gridded.ds[gridded.variables[0]].attrs.get(ATTRIBUTE)
    if name is None or gridded.members is None:
        return None
    # This comes first, because a lazy result writes its history as it is computed.
    given = np.asarray(gridded.states(np.array([last]), trajectory))[:, 0]
    if (path := find_kept(str(name))) is None:
        warnings.warn(
            "The data have fewer frames than the model's history, and the earlier ones are no "
            "longer in this user's cache. For a sharp forecast, join the earlier results to them.",
            stacklevel=2,
        )
        return None
    header, tensors = storage.read(path, "history")
    members = pd.Index(header["members"]).get_indexer(list(map(str, gridded.members)))
    case = pd.Index(header["trajectories"]).get_indexer([str(gridded.trajectories[trajectory])])[0]
    steps = np.arange(last + 1 - tensors["history"].shape[2], last + 1)
    made = transform.model.hash, gridded.clock.keys(steps)[-1]
    if (header["model"], header["time"]) != made or min(case, members.min()) < 0:
        return None
    phase = torch.tensor(transform.phase(steps, trajectory))
    frames = transform.climatology.decode(tensors["history"][members, case], phase).numpy()
    rounding = 0.01 * np.nanstd(given)
    return frames if np.allclose(frames[:, -1], given, 1e-6, rounding, equal_nan=True) else None
