"""One task: sample a block of steps for a chunk of members, on this worker's device."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from xguard.dispatch.devices import Weights, choose_device, full_precision, turn_on
from xguard.dispatch.run import Origin, Readings, Run, Settings
from xguard.priors.climatology import Climatology
from xguard.priors.prior import Prior
from xguard.sampling.measurement import Measurement
from xguard.sampling.method import Method, State, Step
from xguard.sampling.noise import Noise, Purpose

CPU = torch.device("cpu")
LARGEST_SHARE = 0.98  # of a station's error variance that can be correlated with others


def sample_block(
    weights: Weights,
    method: Method,
    settings: Settings,
    run: Run,
    known: np.ndarray,
    before: Origin | State,
    keys: Sequence[Sequence[int]],
    resume: int,
    stop: int,
) -> tuple[State, np.ndarray]:
    """Sample the steps of `run` from `resume` on, and hand over its frames before `stop`.

    `known` stands for `run.known`, computed. Frames from `stop` on stay in the returned state,
    since later observations may still revise them. `keys` (members, trajectories) name the noise,
    and the frames come as (members, trajectories, steps, state).
    """
    run, members = replace(run, known=known), [key for member in keys for key in member]
    device = choose_device(settings.device)
    with turn_on(device), full_precision(device), torch.inference_mode(False), torch.no_grad():
        prior, noise = weights.on(device), Noise(settings.seed, members, device)
        if isinstance(before, Origin):
            before = State(_first_history(prior, before, run, settings.climatology, noise))
        state = _moved(before, device)
        for row in range(resume - run.steps[0], len(run.steps), method.stride):
            rows = range(row, min(row + method.stride, len(run.steps)))
            steps = [_step(run, i, settings, prior, device) for i in rows]
            try:
                state = method.advance(prior, state, steps, noise)
            except torch.linalg.LinAlgError as error:  # an overflow may reach a solver first
                raise _blown_up(run, row) from error
            if not all(bool(frame.isfinite().all()) for frame in state.frames[-len(steps) :]):
                raise _blown_up(run, row)
            wanted = max(0, run.steps[rows[-1]] + 1 - run.first)  # bridging frames are not
            state = replace(state, frames=state.frames[max(0, len(state.frames) - wanted) :])
        state = _moved(state, CPU)

    rows_out = np.flatnonzero((run.steps >= run.first) & (run.steps < stop)).tolist()
    block = np.empty((len(members), len(rows_out), prior.geometry.size), settings.dtype)
    for column, row in enumerate(rows_out):
        block[:, column] = _decode(state.frames[column], run, row, settings.climatology)
    block = block.reshape(len(keys), -1, *block.shape[1:])
    return replace(state, frames=state.frames[len(rows_out) :]), block


def _blown_up(run: Run, row: int) -> FloatingPointError:
    return FloatingPointError(
        f"The sampler produced NaN or infinity at step {run.steps[row] - run.first + 1} of the "
        "period. Check the start and the observations for wild values or wrong units. If they are "
        "sound, use the default method, or train the model for longer."
    )


def _moved(state: State, device: torch.device) -> State:
    return replace(
        state,
        history=state.history.to(device),
        frames=tuple(frame.to(device) for frame in state.frames),
        localisation=None if state.localisation is None else state.localisation.to(device),
        errors={variable: evidence.to(device) for variable, evidence in state.errors.items()},
    )


def _first_history(
    prior: Prior, origin: Origin, run: Run, climatology: Climatology, noise: Noise
) -> Tensor:
    phase = torch.tensor(origin.phase)
    frames = climatology.encode(torch.tensor(origin.frames), phase).to(noise.device)
    if not origin.cold:
        return frames.expand(len(noise.members), -1, -1)
    normal = noise.at(int(run.times[0]), Purpose.START)
    return prior.start(phase.to(noise.device), normal, frames[:, 0])


def _known(run: Run, row: int) -> np.ndarray | None:
    column = np.searchsorted(run.known_steps, run.steps[row])
    given = column < len(run.known_steps) and run.known_steps[column] == run.steps[row]
    return run.known[:, column] if given and not np.isnan(run.known[:, column]).all() else None


def _step(run: Run, row: int, settings: Settings, prior: Prior, device: torch.device) -> Step:
    """What is given at one step, as anomalies."""
    phase, number = torch.tensor(run.phase[row : row + 1]), run.steps[row]
    climatology = settings.climatology
    step = Step(int(run.times[row]), phase.to(device), torch.tensor(settings.pace).to(device))
    if run.readings and len((readings := run.readings.between(number, number + 1)).step):
        observed = _measurement(readings, settings, phase, prior.geometry.cells, device)
        step = replace(step, observed=observed)
    if (values := _known(run, row)) is not None:
        step = replace(step, known=climatology.encode(torch.tensor(values), phase).to(device))
        if run.background is not None and number >= run.first:
            scale = climatology.scale(phase)[0]
            background = torch.where(scale > 0, torch.tensor(run.background) / scale, 0)
            step = replace(step, background=background.float().to(device))
    return step


def _measurement(
    readings: Readings, settings: Settings, phase: Tensor, cells: int, device: torch.device
) -> Measurement:
    """Each row is scaled by the climate's deviation there, so that units do not matter."""
    climatology = settings.climatology
    mean, scale = climatology.mean(phase)[0].numpy(), climatology.scale(phase)[0].numpy()
    unit = readings.operator @ scale
    readings, unit = readings[unit > 0], unit[unit > 0]  # a constant cell has nothing to learn
    entries = readings.operator.tocoo()
    missing = np.isnan(readings.variance)
    variable = readings.operator.indices[readings.operator.indptr[:-1]] // cells
    variance = np.where(missing, 1, (readings.variance / unit**2).clip(1e-12, 1e12))
    shared = np.zeros((len(unit), 0))
    if settings.error_root is not None and (readings.station >= 0).any():
        share = np.where(readings.station >= 0, LARGEST_SHARE, 0)
        shared = settings.error_root[readings.station] * np.sqrt(share * variance)[:, None]
        variance *= 1 - share

    def tensor(values: np.ndarray, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=device)

    return Measurement(
        rows=tensor(entries.row, torch.long),
        columns=tensor(entries.col, torch.long),
        weights=tensor(entries.data * scale[entries.col] / unit[entries.row]),
        size=len(mean),
        values=tensor((readings.value - readings.operator @ mean) / unit)[None],
        variance=tensor(variance),
        unknown=tensor(np.where(missing, variable, -1), torch.long),
        shared=tensor(shared),
    )


def _decode(frame: Tensor, run: Run, row: int, climatology: Climatology) -> np.ndarray:
    values = climatology.decode(frame, torch.tensor(run.phase[row : row + 1])).numpy()
    if (known := _known(run, row)) is None:
        return values
    exact = ~np.isnan(known) & climatology.domain.numpy()
    if run.background is not None:
        exact &= run.background == 0
    return np.where(exact, known, values)  # what was given comes back to the last bit
