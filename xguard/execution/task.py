"""One task: sample a block of steps for a chunk of members, on this worker's device."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xguard.assimilation.background import BackgroundCovariance
from xguard.assimilation.method import Method
from xguard.assimilation.noise import Noise, Purpose
from xguard.assimilation.propagation import MemberExecutor
from xguard.assimilation.start_error import excess_noise
from xguard.assimilation.state import State, Step
from xguard.execution.cluster import ClusterExecutor, current_worker
from xguard.execution.devices import CPU, Turn, Weights, describe_device, sampling_on
from xguard.execution.plan import InitialCondition, Run, Segment, SharedInputs
from xguard.priors.base import Prior
from xguard.priors.climatology import Climatology
from xguard.summary import logger
from xguard.trees import to_device


def sample_block(
    weights: Weights,
    method: Method,
    shared: SharedInputs,
    run: Run,
    known: np.ndarray,
    before: InitialCondition | State,
    keys: Sequence[Sequence[int]],
    resume: int,
    stop: int,
) -> tuple[State, np.ndarray, set[str]]:
    """Sample the steps of `run` from `resume` on, and hand over its frames before `stop`.

    `known` stands for `run.known`, computed. Frames from `stop` on stay in the returned state,
    since later observations may still revise them. `keys` (members, trajectories) name the noise,
    and the frames come as (members, trajectories, steps, state). Last come the devices used.
    """
    run, members = replace(run, known=known), [key for member in keys for key in member]
    worker, executor = current_worker(), MemberExecutor()
    turn = Turn(shared.device, len(members) * weights.prior.geometry.size)
    if worker and method.couples:
        executor = ClusterExecutor(weights, turn, shared.share, shared.rivals)
    with sampling_on(turn, rough=method.sequential and weights.prior.tolerates_tf32) as device:
        prior = weights.on(device)
        sums: list[Tensor] = []

        def noise_at(row: int) -> Noise:
            ahead = (run.times[row] - run.times[row, 0]).tolist()
            return Noise(shared.seed, members, device, ahead * (len(members) // len(ahead)))

        if isinstance(before, InitialCondition):
            history = _first_history(prior, before, run, shared, noise_at(0))
            before = State(history, adaptive=before.adaptive)
        state = before.to(device)
        for row in range(resume - run.steps[0], len(run.steps), method.stride):
            rows, noise = range(row, min(row + method.stride, len(run.steps))), noise_at(row)
            steps = [_step(run, i, shared, prior, noise) for i in rows]
            try:
                state = method.advance(prior, state, steps, noise, executor)
            except torch.linalg.LinAlgError as error:  # An overflow may reach a solver first.
                raise _blown_up(run, resume, [*sums, torch.tensor(torch.nan)]) from error
            # The sums are looked at only after the block, since looking makes the host wait for a
            # card.
            sums += [frame.sum() for frame in state.frames[-len(steps) :]]
            # Frames that only bridge a gap are not wanted.
            wanted = max(0, run.steps[rows[-1]] + 1 - run.first)
            state = replace(state, frames=state.frames[max(0, len(state.frames) - wanted) :])
        state = state.to(CPU)
        if sums and not bool(torch.stack(sums).isfinite().all()):
            raise _blown_up(run, resume, sums)
    if not shared.feedback:
        rejections = (part[part[:, 3] > 0] for part in state.diagnostics)
        state = replace(state, diagnostics=tuple(part for part in rejections if len(part)))
    places = {describe_device(device, worker), *executor.places}
    logger.debug("sampled steps %d to %d on %s", resume, stop, ", ".join(sorted(places)))

    rows_out = np.flatnonzero((run.steps >= run.first) & (run.steps < stop)).tolist()
    block = np.empty((len(members), len(rows_out), prior.geometry.size), shared.dtype)
    for column, row in enumerate(rows_out):
        block[:, column] = _decode(state.frames[column], run, row, shared.climatology)
    block = block.reshape(len(keys), len(keys[0]), *block.shape[1:])
    return replace(state, frames=state.frames[len(rows_out) :]), block, places


def approached(
    weights: Weights,
    method: Method,
    shared: SharedInputs,
    segment: Segment,
    members: slice,
    keys: Sequence[Sequence[int]],
) -> InitialCondition | State:
    """Return what these `members` start from, after the `segment` of an approach."""
    origin, run = segment[0].of_members(members), segment[1]
    if (begin := int(run.steps[0])) == run.first:
        return origin
    known, run = run.known_in(begin, run.first, members), run.part(begin, run.first)
    return sample_block(weights, method, shared, run, known, origin, keys, begin, run.first)[0]


def _blown_up(run: Run, resume: int, sums: Sequence[Tensor]) -> FloatingPointError:
    step = resume + [bool(each.isfinite()) for each in sums].index(False)
    return FloatingPointError(
        f"The sampler produced NaN or infinity at step {step - run.first + 1} of the "
        "period. Check the start and the observations for wild values or wrong units. If they are "
        "sound, use the default method, or train the model for longer."
    )


def _first_history(
    prior: Prior, origin: InitialCondition, run: Run, shared: SharedInputs, noise: Noise
) -> Tensor:
    phase, climatology = torch.tensor(origin.phase), shared.climatology
    shared.range_check(origin.frames, phase, "in the frames that the run starts from")
    frames = climatology.encode(torch.tensor(origin.frames), phase).to(noise.device)
    error: Tensor | None = None
    if shared.start_error is not None and not origin.own:
        error = _in_anomalies(torch.tensor(shared.start_error), origin.frames, phase, climatology)
    elif frames.shape[1] and not (origin.cold or origin.own):
        error = excess_noise(prior, frames, phase[:, -1, :2].to(noise.device))
    if error is not None and bool(error.any()):
        draws = noise.at(int(run.times[0, 0]), Purpose.START_ERROR)(frames[0].numel())
        frames = prior.tied(frames + error.to(noise.device) * draws.unflatten(1, frames.shape[1:]))
    if not origin.cold:
        return frames.expand(len(noise.members), -1, -1)
    normal = noise.at(int(run.times[0, 0]), Purpose.START)
    return prior.start(phase[:, 0, :2].to(noise.device), normal, frames[:, 0])


def _in_anomalies(error: Tensor, frames: Any, phase: Tensor, climatology: Climatology) -> Tensor:
    """Transform the `error` of `frames`, by the slope over one error either side."""
    above, below = (climatology.encode(torch.tensor(frames) + e, phase) for e in (error, -error))
    return ((above - below) / 2).nan_to_num()


def _known(run: Run, row: int) -> np.ndarray | None:
    column = np.searchsorted(run.known_steps, run.steps[row])
    given = column < len(run.known_steps) and run.known_steps[column] == run.steps[row]
    if not given:
        return None
    values = run.known[:, column]
    if background := run.background_at(run.steps[row]):
        values = np.where(background.weight > 0, values, np.nan)
    return None if np.isnan(values).all() else values


def _step(run: Run, row: int, shared: SharedInputs, prior: Prior, noise: Noise) -> Step:
    """Gather what is given at one step, as anomalies on the device."""
    phase, number = torch.tensor(run.phase_at(row, len(noise.members))), run.steps[row]
    climatology, device = shared.climatology, noise.device
    pace = torch.tensor(shared.pace).to(device)
    timed = torch.cat([phase[:, :2], phase[:, 2 + prior.geometry.size :]], 1)
    step = Step(int(run.times[row, 0]), timed.to(device), pace)
    if run.likelihoods and len((likelihoods := run.likelihoods.between(number, number + 1)).step):
        given = shared.pace, prior.geometry.cells, shared.quantities, shared.error_root
        likelihood = likelihoods.standardised(climatology, phase, *given)
        step = replace(step, likelihood=to_device(likelihood, device))
    if (values := _known(run, row)) is not None:
        shared.range_check(values, phase, f"at {shared.range_check.clock.text(number)}")
        known = climatology.encode(torch.tensor(values), phase)
        if background := run.background_at(number):
            scale = (climatology.deviation if background.seasonal else climatology.scale(phase))[0]
            known = known - torch.tensor(1 - background.weight).float() * known.mean(0)
            deviation = torch.where(scale > 0, torch.tensor(background.deviation) / scale, 0)
            for own, error in background.amounts:
                mean, size = (each(phase)[0, own] for each in (climatology.mean, climatology.scale))
                amount = (mean + size * known[0, own]).numpy()
                known[0, own] = ((torch.tensor(error.mean(amount)) - mean) / size).where(
                    size > 0, 0
                )
                deviation[own] = (
                    (torch.tensor(error.size(amount)) / size).where(size > 0, 0).nan_to_num()
                )
            step = replace(
                step,
                background=BackgroundCovariance(
                    deviation.float().to(device), background.scale, background.seasonal
                ),
            )
        step = replace(step, known=known.to(device))
    return step


def _decode(frame: Tensor, run: Run, row: int, climatology: Climatology) -> np.ndarray:
    values = climatology.decode(frame, torch.tensor(run.phase_at(row, len(frame)))).numpy()
    if (known := _known(run, row)) is None:
        return values
    exact = ~np.isnan(known) & climatology.domain.numpy()
    if background := run.background_at(run.steps[row]):
        exact &= background.deviation == 0
    return np.where(exact, known, values)  # What was given comes back to the last bit.
