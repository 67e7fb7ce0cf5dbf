"""Fewer members at a time, if memory runs out under a method whose members are independent."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from xguard.priors.prior import Prior
from xguard.sampling.method import Method, State, Step
from xguard.sampling.noise import Noise
from xguard.sampling.propagation import of_rows


class Halving:
    def __init__(self, method: Method) -> None:
        self.method, self.most = method, math.inf

    def advance(self, prior: Prior, state: State, steps: Sequence[Step], noise: Noise) -> State:
        members = len(state.history)
        if members <= self.most:
            try:
                return self.method.advance(prior, state, steps, noise)
            except torch.OutOfMemoryError:
                if members == 1:
                    raise
                self.most = members - 1
        halves = []
        for rows in (slice(members // 2), slice(members // 2, members)):
            half = State(state.history[rows], tuple(frame[rows] for frame in state.frames))
            own = [replace(step, phase=of_rows(step.phase, rows)) for step in steps]
            halves.append(self.advance(prior, half, own, noise.of(rows)))
        frames = tuple(map(torch.cat, zip(*(half.frames for half in halves), strict=True)))
        return replace(state, history=torch.cat([half.history for half in halves]), frames=frames)
