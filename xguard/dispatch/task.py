"""One task: sample a block of steps for a chunk of members, on this worker's device."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from xguard.dispatch.devices import CPU, Weights, sampling_on, where
from xguard.dispatch.helpers import ClusterCrew, current_worker
from xguard.dispatch.measuring import measurement
from xguard.dispatch.run import Common, Origin, Run, Segment
from xguard.priors.climatology import Climatology
from xguard.priors.prior import Prior
from xguard.sampling.background import Background
from xguard.sampling.filtering import Filter
from xguard.sampling.halving import Halving
from xguard.sampling.method import Method, State, Step
from xguard.sampling.noise import Noise, Purpose
from xguard.sampling.propagation import Crew

_log = logging.getLogger("xguard")


def sample_block(
    weights: Weights,
    method: Method,
    common: Common,
    run: Run,
    known: np.ndarray,
    before: Origin | State,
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
    worker, crew = current_worker(), Crew()
    if worker and method.couples:
        crew = ClusterCrew(weights, common.device, common.share, common.rivals)
    sampler = replace(method, crew=crew) if isinstance(method, Filter) else Halving(method)
    rough = isinstance(method, Filter) and weights.rough
    with sampling_on(
        common.device, len(members) * weights.prior.geometry.size, rough=rough
    ) as device:
        prior = weights.on(device)
        sums: list[Tensor] = []

        def noise_at(row: int) -> Noise:
            ahead = (run.times[row] - run.times[row, 0]).tolist()
            return Noise(common.seed, members, device, ahead * (len(members) // len(ahead)))

        if isinstance(before, Origin):
            history = _first_history(prior, before, run, common.climatology, noise_at(0))
            before = State(history, experience=before.experience)
        state = before.to(device)
        for row in range(resume - run.steps[0], len(run.steps), method.stride):
            rows, noise = range(row, min(row + method.stride, len(run.steps))), noise_at(row)
            steps = [_step(run, i, common, prior, noise) for i in rows]
            try:
                state = sampler.advance(prior, state, steps, noise)
            except torch.linalg.LinAlgError as error:  # an overflow may reach a solver first
                raise _blown_up(run, resume, [*sums, torch.tensor(torch.nan)]) from error
            # Looked at only after the block, since looking makes the host wait for a card.
            sums += [frame.sum() for frame in state.frames[-len(steps) :]]
            wanted = max(0, run.steps[rows[-1]] + 1 - run.first)  # bridging frames are not
            state = replace(state, frames=state.frames[max(0, len(state.frames) - wanted) :])
        state = state.to(CPU)
        if sums and not bool(torch.stack(sums).isfinite().all()):
            raise _blown_up(run, resume, sums)
    if not common.feedback:
        rejections = (part[part[:, 3] > 0] for part in state.verdicts)
        state = replace(state, verdicts=tuple(part for part in rejections if len(part)))
    places = {where(device, worker), *(crew.places if isinstance(crew, ClusterCrew) else ())}
    _log.info("sampled steps %d to %d on %s", resume, stop, ", ".join(sorted(places)))

    rows_out = np.flatnonzero((run.steps >= run.first) & (run.steps < stop)).tolist()
    block = np.empty((len(members), len(rows_out), prior.geometry.size), common.dtype)
    for column, row in enumerate(rows_out):
        block[:, column] = _decode(state.frames[column], run, row, common.climatology)
    block = block.reshape(len(keys), len(keys[0]), *block.shape[1:])
    return replace(state, frames=state.frames[len(rows_out) :]), block, places


def approached(
    weights: Weights,
    method: Method,
    common: Common,
    segment: Segment,
    members: slice,
    keys: Sequence[Sequence[int]],
) -> Origin | State:
    """What these `members` start from, after the `segment` that an `Origin.approach` gave."""
    origin, run = segment[0].of_members(members), segment[1]
    if (begin := int(run.steps[0])) == run.first:
        return origin
    known, run = run.known_in(begin, run.first, members), run.part(begin, run.first)
    return sample_block(weights, method, common, run, known, origin, keys, begin, run.first)[0]


def _blown_up(run: Run, resume: int, sums: Sequence[Tensor]) -> FloatingPointError:
    step = resume + [bool(each.isfinite()) for each in sums].index(False)
    return FloatingPointError(
        f"The sampler produced NaN or infinity at step {step - run.first + 1} of the "
        "period. Check the start and the observations for wild values or wrong units. If they are "
        "sound, use the default method, or train the model for longer."
    )


def _first_history(
    prior: Prior, origin: Origin, run: Run, climatology: Climatology, noise: Noise
) -> Tensor:
    phase = torch.tensor(origin.phase)
    frames = climatology.encode(torch.tensor(origin.frames), phase).to(noise.device)
    if not origin.cold:
        return frames.expand(len(noise.members), -1, -1)
    normal = noise.at(int(run.times[0, 0]), Purpose.START)
    return prior.start(phase[:, 0, :2].to(noise.device), normal, frames[:, 0])


def _known(run: Run, row: int) -> np.ndarray | None:
    column = np.searchsorted(run.known_steps, run.steps[row])
    given = column < len(run.known_steps) and run.known_steps[column] == run.steps[row]
    if not given:
        return None
    values = run.known[:, column]
    if run.background is not None and run.steps[row] >= run.first:
        values = np.where(run.background.weight > 0, values, np.nan)
    return None if np.isnan(values).all() else values


def _step(run: Run, row: int, common: Common, prior: Prior, noise: Noise) -> Step:
    """What is given at one step, as anomalies."""
    phase, number = torch.tensor(run.phase_at(row, len(noise.members))), run.steps[row]
    climatology, device = common.climatology, noise.device
    pace = torch.tensor(common.pace).to(device)
    step = Step(int(run.times[row, 0]), phase[:, :2].to(device), pace)
    if run.readings and len((readings := run.readings.between(number, number + 1)).step):
        observed = measurement(readings, common, phase, prior.geometry.cells, device)
        step = replace(step, observed=observed)
    if (values := _known(run, row)) is not None:
        known = climatology.encode(torch.tensor(values), phase)
        if (doubt := run.background) is not None and number >= run.first:
            scale = (climatology.deviation if doubt.seasonal else climatology.scale(phase))[0]
            known = known - torch.tensor(1 - doubt.weight).float() * known.mean(0)
            deviation = torch.where(scale > 0, torch.tensor(doubt.deviation) / scale, 0)
            step = replace(step, background=Background(deviation.float().to(device), doubt.scale))
        step = replace(step, known=known.to(device))
    return step


def _decode(frame: Tensor, run: Run, row: int, climatology: Climatology) -> np.ndarray:
    values = climatology.decode(frame, torch.tensor(run.phase_at(row, len(frame)))).numpy()
    if (known := _known(run, row)) is None:
        return values
    exact = ~np.isnan(known) & climatology.domain.numpy()
    if run.background is not None:
        exact &= run.background.deviation == 0
    return np.where(exact, known, values)  # what was given comes back to the last bit
