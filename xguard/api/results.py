"""Label the samples of `forecast` and `assimilate`, and say how they were made."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from xguard import catalogue
from xguard.api.own_model import NOISE_ATTRIBUTE, noise_sizes
from xguard.arguments import listed
from xguard.assimilation.model_error import noise_multiple
from xguard.execution.job import Job, Outcome, Runs
from xguard.execution.plan import InitialCondition, Run
from xguard.grid.axes import UNNAMED
from xguard.grid.clock import Clock
from xguard.grid.output import as_hindcasts, conforming, label_ensemble
from xguard.priors.external import DynamicsPrior, EnsemblePrior
from xguard.summary import announce
from xguard.version import __version__


def labelled_result(
    job: Job, samples: Any, steps: np.ndarray, starts: np.ndarray | None = None, **labels: Any
) -> xr.Dataset:
    """Label `samples`, as hindcasts if they have `starts`. `labels` go to `label_ensemble`."""
    gridded, model, options = job.transform.gridded, job.transform.model, job.options
    provenance: dict[str, Any] = {"version": __version__}
    # An ensemble's prior holds this call's members, and must serve no later call.
    if not isinstance(model.prior, EnsemblePrior):
        provenance |= {"model": catalogue.reference(model), "model_hash": model.hash}
    provenance |= {"prior": model.kind, "method": job.method_name, "seed": options.seed}
    if starts is not None:  # Each hindcast was a run of its own.
        samples = samples.reshape(len(samples), -1, *steps.shape, gridded.size)
        samples = samples.reshape(*samples.shape[:2], steps.size, gridded.size)
    result = label_ensemble(
        samples,
        gridded,
        members=options.members,
        steps=steps.ravel(),
        provenance=provenance,
        **labels,
    )
    for name in gridded.variables if options.lazy else ():
        lazy = result[name].data
        result[name].data = lazy.map_blocks(np.asarray, token=job.lazy_name, meta=lazy)
    result = result if starts is None else as_hindcasts(result, gridded, starts)
    return conforming(result, "Ensemble")


def noise_estimate(job: Job, outcome: Outcome) -> dict[str, str]:
    """Record in the result what is known of the error of the user's model, and say so."""
    prior, belief = job.transform.model.prior, job.transform.model.prior.noise_belief
    if not (isinstance(prior, DynamicsPrior) and belief and belief.width):
        return {}
    evidence = [state.adaptive.noise_evidence for state in outcome.states] or [None]
    if not (multiple := float(np.mean([noise_multiple(belief, own) for own in evidence]))):
        return (
            {} if job.method.couples else {"noise": "none is known, so only the start has a spread"}
        )
    sizes = noise_sizes(prior.climatology, job.transform.gridded, multiple)
    for name, size in sizes.items():
        outcome.result[name].attrs[NOISE_ATTRIBUTE] = size
    return {
        "noise": ", ".join(f"{name} {size:.2g}" for name, size in sizes.items()) + ", estimated"
    }


def of_input_type(result: xr.Dataset, given: xr.Dataset | xr.DataArray) -> Any:
    if isinstance(given, xr.DataArray):
        return result[UNNAMED if given.name is None else given.name].rename(given.name)
    return result


def announce_run(
    call: str,
    job: Job,
    runs: Runs,
    steps: np.ndarray,
    details: Mapping[str, str],
    *,
    fitted_here: bool,
) -> None:
    """Give the call's one summary."""
    gridded, model, options = job.transform.gridded, job.transform.model, job.options
    name, clock = repr(model.source) if model.source else model.hash[:12], gridded.clock
    described = f"{model.kind} prior {name}, fitted on {' to '.join(model.signature.period)}"
    if not model.prior.has_climate:
        described = f"your own {model.kind}"
    elif fitted_here:
        described += "; train a diffusion prior with ds.guard.fit(kind='diffusion', minutes=10)"
    starts = dict.fromkeys(_described_start(*segments[0], clock) for segments in runs)
    lines = {"model": described, "start": "; ".join(list(starts)[:3]), **details}
    if isinstance(model.prior, EnsemblePrior):
        del lines["start"]
    if gridded.axes.left_out:
        lines["left out"] = f"{listed(gridded.axes.left_out)}: not fields on the grid"
    announce(
        f"xguard.{call}: {len(options.members)} members, {len(steps)} steps from "
        f"{clock.text(steps[0])} to {clock.text(steps[-1])}, method {job.method_name}, "
        f"seed {options.seed}",
        lines,
    )


def _described_start(origin: InitialCondition, run: Run, clock: Clock) -> str:
    if origin.approach:
        return "the grid's latest frames, which are read when the result is computed"
    if origin.cold and np.isnan(origin.frames).all():
        return "the prior"
    last = max([run.steps[0] - 1, *run.known_steps[run.known_steps < run.first]])
    gap = f", then {run.first - last - 1} steps of forecast" if last < run.first - 1 else ""
    drawn = " (too few whole frames, so the rest of the history is drawn)" if origin.cold else ""
    return f"the grid up to {clock.text(last)}{drawn}{gap}"
