"""An ensemble analysis of a period, from a record and observations."""

import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from xguard import catalogue
from xguard.api.inputs import default_model, with_forcing
from xguard.api.methods import MethodChoice, MethodLike
from xguard.api.own_model import OwnEnsemble, ensemble_model, resolved
from xguard.api.period import Period, in_known_seasons
from xguard.api.results import announce_run, labelled_result, noise_estimate, of_input_type
from xguard.api.stations_alone import Sampling, from_one_image, from_stations_alone, has_no_record
from xguard.arguments import positive_number, whole_number
from xguard.dynamics import Deviation, Dynamics
from xguard.execution.allocator import reusing_memory
from xguard.execution.job import Job, execute
from xguard.execution.options import Chunks, Options, require_room, require_room_for_means
from xguard.execution.restart import cycling, holding, read_restart, write_restart
from xguard.execution.segments import plan_analysis
from xguard.grid.axes import on_valid_times
from xguard.grid.flags import GoodFlags
from xguard.grid.gridded import Gridded
from xguard.observations.bias_table import BiasTable
from xguard.observations.early import early_reports, with_early_reports
from xguard.observations.feedback import feedback_table, flag_rejections, summary_lines
from xguard.observations.given_errors import Error
from xguard.observations.ingest import ingest
from xguard.observations.io.sources import Source
from xguard.observations.io.tables import Columns
from xguard.observations.preprocessing import ObservationSettings, preprocess, require_observations
from xguard.observations.quantities import Operators
from xguard.observations.table import ObservationTable
from xguard.observations.window import AssimilationWindow, observed_steps
from xguard.transform import StateTransform


@reusing_memory()
def assimilate[Data: (xr.Dataset, xr.DataArray)](
    ds: Data,
    obs: Source | Sequence[Source] | None = None,
    *,
    time: Any = None,
    model: catalogue.ModelLike | Dynamics | None = None,
    start_error: Deviation | None = None,
    error: Error = None,
    bias: BiasTable | None = "station",
    background: bool | float = True,
    lag: int | None = None,
    match: Mapping[Hashable, Hashable] | None = None,
    columns: Columns = None,
    operators: Operators | None = None,
    good_flags: GoodFlags = None,
    qc: bool = True,
    feedback: bool = False,
    forcing: xr.Dataset | xr.DataArray | None = None,
    restart: str | os.PathLike[str] | None = None,
    members: int | None = None,
    seed: int | None = None,
    method: MethodLike = None,
    chunks: Chunks = None,
    device: str | None = None,
    store: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
) -> Any:
    """Sample the state, given what `ds` knows on the grid and what `obs` measured.

    NaN in `ds`, and any time beyond it, is unknown. With no `obs`, this fills the gaps in `ds`.
    An ensemble that comes with no record and no model is updated with its own covariance.
    Where `ds` has only coordinates and static fields, or is one image with holes, a covariance is
    fitted to the observed values themselves, and they are kriged. `model`,
    `start_error`, `forcing`, `members`, `seed`, `chunks`, `device`, `store` and `overwrite` are as
    for `forecast`.

    Args:
        obs: A masked field, stations, a DataFrame, a file's path, or a list of these.
        time: The period to return, as a slice. By default it runs from the first to the last time
            in `obs`. Observations outside it that overlap `ds` serve to estimate bias and error.
        error: The observations' standard deviation in the grid's units: a number, a DataArray, or
            a mapping by variable. By default the file's own, or else estimated.
        bias: By default a station's usual departure from `ds` is its own, and is removed. None
            trusts the stations. Or a table from `learn_bias`, or the path of one.
        background: Values of `ds` inside the period are corrected by the observations. A number
            is their error, which is otherwise estimated. False ignores them altogether.
        lag: How many steps back an observation may revise; 0 is a filter.
        match: The observed name of each grid variable, as in {"air": "tas"}. By default the same
            name, or else the same standard name.
        columns: The column of a table for any of the roles "time", "lat", "lon", "station",
            "variable", "value", "units" and "flag", as in {"time": "valid"}.
        operators: For an observed variable that the grid lacks, a function of the grid's variables
            by name, as in {"speed": lambda u, v: torch.hypot(u, v)}. It takes torch tensors in the
            grid's units, and gives the observed units.
        good_flags: The quality flags' values or meanings to accept, or a mapping of them by
            variable; "all" ignores flags. By default, those whose meaning is not a fault.
        qc: False keeps gross errors, and does not check the units.
        feedback: True also returns a table of every observation, with its status, bias, error
            and departures before and after. The result is then computed at once.
        restart: A NetCDF file that carries a cycle from call to call. If it exists, the run
            continues from it; afterwards it is replaced.
        method: As for `forecast`, "enkf" for the ensemble Kalman update alone, or an
            `xguard.EnsembleFilter` that fixes the localisation or the inflation.

    Returns:
        An ensemble with the dimensions `(realization, [trajectory], time, *space)`, and the table
        if `feedback` is asked for.
    """
    switched = isinstance(background, bool | np.bool_)
    background_error = None if switched else positive_number("background", background)
    lag = None if lag is None else whole_number("lag", lag, 0)

    reading: dict[str, Any] = {"match": match, "error": error, "good_flags": good_flags}
    reading["columns"] = columns
    if model is None and not restart and has_no_record(ds, observed=obs is not None):
        others: dict[str, Any] = {"start_error": start_error, "lag": lag, "operators": operators}
        others |= {
            "store": store,
            "forcing": forcing,
            "method": method,
            "feedback": feedback or None,
        }
        others["bias"] = None if isinstance(bias, str) and bias == "station" else bias
        if stray := [name for name, value in others.items() if value is not None]:
            raise ValueError(f"{stray[0]}= needs a gridded record or a model=. Leave it out.")
        sampling = Sampling.of(members, seed, chunks)
        if obs is None:
            return from_one_image(ds, sampling)
        return from_stations_alone(ds, obs, time, sampling, qc=bool(qc), **reading)

    # Open the grid and the model.
    ds = on_valid_times(ds) if isinstance(model, Dynamics) else ds
    given = resolved(model, ds)
    reading |= {
        "operators": operators,
        "keep_places": feedback or restart is not None,
    }

    def read(gridded: Gridded, *, may_lack: bool = False) -> ObservationTable:
        return ingest(gridded, obs, may_lack=may_lack, **reading)

    plain = not (given or restart or obs is None) and forcing is None and switched and background
    if own := OwnEnsemble.of(ds, time, read) if plain else None:
        gridded, forced, given = own.gridded, None, ensemble_model(own.gridded, own.steps)
    else:
        gridded, forced = with_forcing(ds, given, forcing)
    clock, choice = gridded.clock, MethodChoice.of(method, given, gridded.size, assimilating=True)
    choice.require_supported(lag=lag, operators=operators, restart=restart)
    options = Options.of(gridded, members, seed, chunks, device, store, overwrite)
    options = options.with_feedback(chunks) if feedback else options
    options = options.with_start_error(gridded, start_error)
    if given and not given.prior.has_climate:  # The last state holds the model's estimated error.
        options = replace(options, keeps_state=options.in_memory)
    if options.store:
        options.store.require_apart(ds, obs, forcing, bias, given and given.source)

    with holding(restart) as file:
        earlier = read_restart(file.path, gridded, given) if file else None
        if file:
            options = cycling(options, earlier, gridded, members=members, seed=seed, chunks=chunks)
        choice.require_members(len(options.members))

        # Read the observations. In a cycle, an instrument may have nothing for a day.
        table = own.table if own else read(gridded, may_lack=bool(earlier))

        # Settle the period, and fit a prior if there is none.
        labelled = table.reports.steps if obs is not None or earlier else gridded.steps
        done = earlier.last if earlier else None
        period = Period.of(
            time, clock, labelled, observed_steps(table), cycle=bool(file), done=done
        )
        usable = gridded.steps if background else np.setdiff1d(gridded.steps, period.steps)
        if own:
            period, usable = Period(own.steps, own.steps, own.steps[:0], open=False), own.steps[:0]
        require_room(
            gridded, options, min(len(period.steps), len(labelled)), coupled=not choice.window
        )
        used = given or default_model(
            gridded, usable, forced, "a shorter time=, or background=True"
        )
        asked = time is not None or not len(period.labelled)
        steps = period.steps
        if used.prior.has_climate:
            steps = in_known_seasons(steps, period.labelled, used.signature, clock, asked=asked)
        require_room(gridded, options, len(steps), coupled=not choice.window)
        table = with_early_reports(table, earlier.early if earlier else None)
        early = early_reports(table, int(steps[-1]), clock, new=period.open) if file else None

        # Check the observations, and estimate their bias and error and the background's.
        transform = StateTransform(gridded, used, forced)
        window = AssimilationWindow(steps, usable, 0 if own else used.prior.order)
        window = (
            earlier.window(window, used.prior, background=bool(background)) if earlier else window
        )
        settings = ObservationSettings(
            bias, background_error, bool(qc), not choice.window, lag == 0
        )
        inputs = preprocess(
            table, transform, window, settings, earlier.stations if earlier else None
        )
        require_observations(inputs.table, gridded, may_be_none=bool(file or time is not None))
        require_room_for_means(gridded, len(options.members), inputs.reach)

        # Sample.
        lag = 0 if own and lag is None else lag
        job = Job(transform, choice.for_analysis(used, lag, inputs), options, choice.sde)
        resumed = earlier if earlier and earlier.continues(steps, used.prior) else None
        runs = plan_analysis(job, steps, inputs, resumed)
        label = partial(labelled_result, job, steps=steps, other_times=table.reports.times)
        error_root = inputs.stations.representativeness.root
        outcome = execute(job, runs, label, error_root, inputs.table.quantities)

        # Report, and leave the restart for the next call.
        flag_rejections(inputs.table, outcome.diagnostics)
        details = {"start": f"{resumed.path}, at {clock.text(resumed.last)}"} if resumed else {}
        details |= period.summary(clock) | summary_lines(
            inputs, transform, settings, ran=outcome.ran
        )
        details |= noise_estimate(job, outcome)
        details |= outcome.details | choice.warnings(used.prior, len(options.members))
        announce_run("assimilate", job, runs, steps, details, fitted_here=given is None)
        if file:
            write_restart(
                file, job, outcome.states, int(steps[-1]), inputs.stations.statistics, early
            )
        result = of_input_type(outcome.result, gridded.original)
        if not feedback:
            return result
        return result, feedback_table(
            inputs.table, transform, outcome.diagnostics, outcome.samples, steps
        )
