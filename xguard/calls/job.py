"""What `forecast` and `assimilate` share: from a model and a period to a labelled ensemble."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import xarray as xr

from xguard import catalogue
from xguard.calls.methods import MethodLike, WindowMethod
from xguard.calls.options import Options
from xguard.calls.start import Start
from xguard.calls.terms import Terms
from xguard.dispatch.devices import Weights
from xguard.dispatch.run import Doubt, Origin, Readings, Run, Segment
from xguard.labels.axes import listed
from xguard.labels.conventions import conforming
from xguard.labels.forcing import Forcing
from xguard.labels.gridded import Gridded
from xguard.labels.output import as_hindcasts, label_ensemble
from xguard.model import Model
from xguard.priors.follmer import InterpolantPrior
from xguard.priors.storage import digest
from xguard.sampling.method import Method
from xguard.sampling.sde import SDE
from xguard.version import __version__

MOST_UNREAD = 2**26  # values in the frames among which a task may look for its start


class Job(Terms):
    """One call's model, method and options, applied to `gridded`."""

    def __init__(
        self,
        gridded: Gridded,
        model: Model,
        method: Method,
        options: Options,
        forcing: Forcing | None = None,
        asked: MethodLike = None,
    ) -> None:
        super().__init__(gridded, model, forcing)
        self.method, self.options = method, options
        self.sde = asked if isinstance(asked, SDE) else None

    @property
    def method_name(self) -> str:
        return str(self.sde or self.method)

    @cached_property
    def weights(self) -> Weights:
        if self.sde is None:
            return Weights(self.model.prior, self.model.hash)
        prior = self.sde.applied_to(self.model.prior)
        descents = [part.descent for part in prior.modules() if isinstance(part, InterpolantPrior)]
        return Weights(prior, digest({self.model.hash: descents}, {}))

    def segment(
        self,
        trajectory: int,
        period: np.ndarray,
        usable: np.ndarray,
        readings: Readings | None = None,
        background: Doubt | None = None,
        resumed: tuple[Origin, int] | None = None,
    ) -> Segment:
        """The run over the consecutive steps of `period`, given the frames at `usable` steps.

        It begins at the latest of those, unless it is `resumed` from an origin at a step.
        """
        gridded, first = self.gridded, int(period[0])
        if resumed:
            origin, begin = resumed
            known_steps = usable[(usable >= begin) & (usable < first)]
        else:
            origin, begin, known_steps = self._start(trajectory, usable, first)
        known_steps = np.concatenate([known_steps, np.intersect1d(usable, period)])
        known = np.empty((1, 0, gridded.size))
        if len(known_steps):
            known = gridded.states(known_steps, trajectory)
        if isinstance(self.method, WindowMethod):
            self._require_plain_start(origin, known, first)
        steps = np.arange(begin, period[-1] + 1)
        times, phase = gridded.clock.keys(steps)[:, None], self.phase(steps, trajectory, period)
        held = np.arange(begin - origin.frames.shape[1], begin)
        origin, phase = replace(origin, phase=self.phase(held, trajectory)[None]), phase[:, None]
        return origin, Run(steps, times, phase, first, known_steps, known, readings, background)

    def _start(
        self, trajectory: int, usable: np.ndarray, first: int
    ) -> tuple[Origin, int, np.ndarray]:
        """See `Start.find`. For a lazy result, frames are left for its tasks to read."""
        gridded, prior = self.gridded, self.model.prior
        context, read = self.method.context(prior), partial(gridded.states, trajectory=trajectory)
        earlier = usable[(usable < first) & (usable >= first - prior.memory - context)]
        start, nothing = Start(earlier, first, context, self.domain), np.empty(0, int)
        if not (self.options.lazy and gridded.lazy):
            return start.find(read)
        if self._continues_a_lazy_result and start.latest is not None:  # which has no holes
            return Origin(read(start.latest), cold=False), int(earlier[-1]) + 1, nothing
        values = len(earlier) * gridded.size * gridded.ds.sizes.get(gridded.axes.member, 1)
        # The paper's methods place their windows, and refuse holes, by what the frames hold.
        plain = not (self.forcing or isinstance(self.method, WindowMethod))
        if plain and 0 < values <= MOST_UNREAD:
            approach = partial(start.approach, gridded.clock)
            return Origin(read(earlier), cold=False, approach=approach), first, nothing
        return start.find(read)

    @property
    def _lazy_name(self) -> str:
        return f"xguard_{self.model.hash[:16]}"

    @property
    def _continues_a_lazy_result(self) -> bool:
        """One of this model's, untouched: any operation on it would have given another name."""
        fields = (self.gridded.ds[name] for name in self.gridded.variables)
        return all(f.chunks and f.data.name.startswith(f"{self._lazy_name}-") for f in fields)

    def _require_plain_start(self, origin: Origin, known: np.ndarray, first: int) -> None:
        """The paper's methods take whole frames before their first step, and none after."""
        context, begin = self.method.context(self.model.prior), self.gridded.clock.text(first)
        if origin.cold:
            raise ValueError(
                f"{self.method} starts from {context} complete frames in a row before {begin}, "
                "and the data have fewer. Give more frames or a smaller history=, or use the "
                "default method, which can start from any."
            )
        if not np.isnan(known).all():
            raise ValueError(
                f"{self.method} takes no values of the grid after the {context} complete frames "
                f"that it starts from. Drop frames with holes before {begin}, give "
                "background=False for the later ones, or use the default method."
            )

    def labelled(
        self, samples: Any, steps: np.ndarray, starts: np.ndarray | None = None, **labels: Any
    ) -> xr.Dataset:
        """`labels` go to `label_ensemble`."""
        gridded, model, options = self.gridded, self.model, self.options
        provenance = {
            "version": __version__,
            "model": catalogue.reference(model),
            "model_hash": model.hash,
            "prior": model.kind,
            "method": self.method_name,
            "seed": options.seed,
        }
        result = label_ensemble(
            samples, gridded, members=options.members, steps=steps, provenance=provenance, **labels
        )
        for name in gridded.variables if options.lazy else ():
            lazy = result[name].data
            result[name].data = lazy.map_blocks(np.asarray, token=self._lazy_name, meta=lazy)
        result = result if starts is None else as_hindcasts(result, gridded, starts)
        return conforming(result, "Ensemble")

    def of_input_type(self, result: xr.Dataset) -> Any:
        if isinstance(original := self.gridded.original, xr.DataArray):
            return result[self.gridded.variables[0]].rename(original.name)
        return result

    def announce(
        self,
        call: str,
        trajectories: Sequence[Sequence[Segment]],
        steps: np.ndarray,
        *,
        fitted_here: bool,
        details: Mapping[str, str],
    ) -> None:
        """Print the call's one summary."""
        clock, model, options = self.gridded.clock, self.model, self.options
        name = repr(model.source) if model.source else model.hash[:12]
        described = f"{model.kind} prior {name}, fitted on {' to '.join(model.signature.period)}"
        if fitted_here:
            described += "; train a diffusion prior with ds.guard.fit(kind='diffusion', minutes=10)"
        starts = [self._describe_start(*segments[0]) for segments in trajectories]
        lines = {"model": described, "start": "; ".join(list(dict.fromkeys(starts))[:3]), **details}
        if left_out := self.gridded.axes.left_out:
            lines["left out"] = f"{listed(left_out)}: not fields on the grid"
        print(
            f"xguard.{call}: {len(options.members)} members, {len(steps)} steps from "
            f"{clock.text(steps[0])} to {clock.text(steps[-1])}, method {self.method_name}, "
            f"seed {options.seed}",
            *(f"  {label + ':':<14}{text}" for label, text in lines.items()),
            sep="\n",
        )

    def _describe_start(self, origin: Origin, run: Run) -> str:
        if origin.approach:
            return "the grid's latest frames, which are read when the result is computed"
        if origin.cold and np.isnan(origin.frames).all():
            return "the prior"
        last = max([run.steps[0] - 1, *run.known_steps[run.known_steps < run.first]])
        gap = f", then {run.first - last - 1} steps of forecast" * int(last < run.first - 1)
        return f"the grid up to {self.gridded.clock.text(last)}{gap}"
