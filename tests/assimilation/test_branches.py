"""Guided draws of a step that jumps one of two ways, with an exact denoiser."""

import math
from functools import partial
from itertools import pairwise

import pytest
import torch

from xguard.assimilation.guidance import MatheronConditioner
from xguard.assimilation.likelihood import Likelihood
from xguard.assimilation.linalg import ProjectedCovariance
from xguard.priors.covariance import Covariance
from xguard.priors.covariance_levels import Patches
from xguard.priors.diffusion import NOISE_LEVELS
from xguard.priors.interpolant import Interpolant
from xguard.priors.sampler import reverse_diffusion

JUMP, JITTER = torch.cos(torch.arange(8) * math.pi / 4), 0.01 * torch.eye(8)
NOISE = torch.outer(JUMP, JUMP) + JITTER
ANCESTRAL = [(level, level / before) for before, level in pairwise([math.inf, *NOISE_LEVELS])]


def denoise(noisy, level):
    inverse = (JITTER + level**2 * NOISE).inverse()
    branch = torch.tanh(noisy @ inverse @ JUMP)[:, None] * JUMP
    return branch + (noisy - branch) @ inverse @ JITTER


@pytest.mark.parametrize("schedule", [ANCESTRAL, Interpolant().schedule()])
@pytest.mark.parametrize(("cells", "error", "upward"), [([0], 0.7, 0.8), ([0, 1, 3], 1.5, 0.3)])
def test_each_branch_gets_its_posterior_weight(schedule, cells, error, upward):
    cells, normal = (
        torch.tensor(cells),
        partial(torch.randn, 3000, generator=torch.Generator().manual_seed(0)),
    )
    values = (
        JUMP * math.log(upward / (1 - upward)) * (error**2 + 0.01) / 2 / JUMP[cells].square().sum()
    )
    whole = Patches(torch.arange(8)[None], torch.linalg.cholesky(NOISE)[None])
    covariance = Covariance([whole], torch.zeros(8))
    likelihood = Likelihood.of_elements(cells, values[None], torch.full((8,), error**2))
    conditioner = MatheronConditioner(ProjectedCovariance(likelihood, covariance), normal)
    draws = reverse_diffusion(
        schedule, torch.zeros(3000, 8), covariance, denoise, normal, conditioner
    )
    assert float((draws @ JUMP > 0).float().mean()) == pytest.approx(upward, abs=0.03)
