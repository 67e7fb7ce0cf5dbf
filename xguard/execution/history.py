"""The earlier frames of a result that is shorter than its model's history.

A day's analysis has one frame, and a forecast from it may need four. The members' whole history
goes to the user's cache, and the result names it in the attribute `xguard_history`.
"""

import warnings

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from xguard.cache import find_kept, keep
from xguard.priors import storage
from xguard.transform import StateTransform

ATTRIBUTE = "xguard_history"


def keep_history(
    result: xr.Dataset, history: Tensor, transform: StateTransform, last: int
) -> xr.Dataset:
    """Keep the anomalies `history` (members, trajectories, frames, state), which end at `last`."""
    gridded, tensors = transform.gridded, {"history": history}
    header = {
        "model": transform.model.hash,
        "time": int(gridded.clock.keys(np.array([last]))[0]),
        "members": list(map(str, result["realization"].values)),
        "trajectories": list(map(str, gridded.trajectories)),
    }
    name = storage.digest(header, tensors)
    keep(name, lambda path: storage.write(path, "history", header, tensors))
    for holder in (result, *(result[variable] for variable in gridded.variables)):
        holder.attrs[ATTRIBUTE] = name
    return result


def kept_history(transform: StateTransform, trajectory: int, last: int) -> np.ndarray | None:
    """Return the frames (members, frames, state) up to step `last`, if the data name them.

    They belong only to members whose frame at that step is still as it was made.
    """
    gridded = transform.gridded
    name = gridded.ds[gridded.variables[0]].attrs.get(ATTRIBUTE)
    if name is None or gridded.members is None:
        return None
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
    given = np.asarray(gridded.states(steps[-1:], trajectory))[:, 0]
    rounding = 0.01 * np.nanstd(given)
    return frames if np.allclose(frames[:, -1], given, 1e-6, rounding, equal_nan=True) else None
