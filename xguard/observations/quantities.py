"""What can be observed: a variable of the grid, or the user's function of some of them."""

import inspect
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from xguard.arguments import listed
from xguard.grid.gridded import Gridded
from xguard.priors.anamorphosis import inverse_anamorphosis
from xguard.transform import StateTransform

type Operators = Mapping[Hashable, Callable[..., Tensor]]
EXAMPLE = "operators={'speed': lambda u, v: torch.hypot(u, v)}"


@dataclass(frozen=True, eq=False)
class Quantity:
    """Something that is observed. `arguments` holds the channels of each variable that it needs.

    `bounds` are those of the arguments that have an anamorphosis.
    """

    name: Hashable
    arguments: dict[str, range]
    first_variable: int
    function: Callable[..., Tensor] | None = None
    bounds: Mapping[str, Tensor] = field(default_factory=dict)

    @property
    def channels(self) -> range:
        """Those of its first argument."""
        return next(iter(self.arguments.values()))

    def __call__(self, channels: Tensor) -> Tensor:
        """Map each channel's weighted part (..., channels) to values (...)."""
        given = {
            name: inverse_anamorphosis(
                channels[..., own.start : own.stop].sum(-1), self.bounds.get(name)
            )
            for name, own in self.arguments.items()
        }
        return self.function(**given) if self.function else next(iter(given.values()))


def quantities(gridded: Gridded, operators: Operators | None) -> list[Quantity]:
    """List the grid's variables, and then the user's functions by name."""
    if not isinstance(operators := {} if operators is None else operators, Mapping):
        raise ValueError(f"operators= names each function's observed variable, as in {EXAMPLE}.")
    own = dict(zip(map(str, gridded.variables), gridded.channels, strict=True))
    plain = [Quantity(v, {str(v): own[str(v)]}, i) for i, v in enumerate(gridded.variables)]
    own = {name: channels for name, channels in own.items() if name not in gridded.turns}
    return plain + [
        _derived(name, operators[name], own, gridded) for name in sorted(operators, key=str)
    ]


def with_bounds(known: Sequence[Quantity], transform: StateTransform) -> list[Quantity]:
    """Have the user's functions undo the anamorphosis, so that they get the grid's units."""
    limits = zip(transform.powers, torch.tensor(transform.bounds).T, strict=False)
    bounds = {name: own for name, own in limits if own[2] < 1}
    return [replace(q, bounds=bounds) if q.function else q for q in known]


def require_observed(known: Sequence[Quantity], offered: Collection[Hashable]) -> None:
    """Refuse a function whose name is misspelt, which would leave its observations unused."""
    if absent := [q.name for q in known if q.function and q.name not in offered]:
        raise ValueError(
            f"operators= names {listed(absent)}, but the observations have {listed(offered)}. Use "
            "the observed variable's name."
        )


def _derived(
    name: Hashable, function: Callable[..., Tensor], channels: dict[str, range], gridded: Gridded
) -> Quantity:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"operators[{name!r}] is not a function with named arguments. Write it as in {EXAMPLE}."
        ) from error
    wanted = [p.name for p in parameters if p.default is p.empty or p.name in channels]
    if not wanted or set(wanted) - set(channels):
        raise ValueError(
            f"operators[{name!r}] takes {listed(wanted)}, but the grid's variables are "
            f"{listed(channels)}. Name its arguments after those that it needs."
        )
    first = min(map(list(map(str, gridded.variables)).index, wanted))
    quantity = Quantity(
        name, {argument: channels[argument] for argument in wanted}, first, function
    )
    _require_differentiable(quantity, len(gridded.variable_of))
    return quantity


def _require_differentiable(quantity: Quantity, variables: int) -> None:
    with torch.inference_mode(False), torch.enable_grad():
        trial = torch.linspace(1, 2, 6 * variables).double().view(2, 3, -1).requires_grad_()
        try:
            values = quantity(trial)
            torch.autograd.grad(values.sum(), trial)
            alone = quantity(trial[:1, :1])
        except (RuntimeError, TypeError, AttributeError) as error:
            raise ValueError(
                f"operators[{quantity.name!r}] cannot be differentiated: {error} It is given torch "
                f"tensors, so use arithmetic and torch's functions, not numpy's, as in {EXAMPLE}."
            ) from error
    if values.shape != (2, 3) or not torch.allclose(alone, values[:1, :1], equal_nan=True):
        raise ValueError(
            f"operators[{quantity.name!r}] must give one value for each place, from the variables "
            "at that place alone. For a mean over an area, give the observations bounds."
        )


def evaluate(known: Sequence[Quantity], which: np.ndarray, variables: np.ndarray) -> np.ndarray:
    """Evaluate, for each row, the quantity number `which` on `variables` (..., rows, variables)."""
    values = np.empty(variables.shape[:-1])
    for number in np.unique(which):
        own = torch.tensor(variables[..., which == number, :])
        values[..., which == number] = known[number](own).detach().numpy()
    return np.where(np.isfinite(values), values, np.nan)
