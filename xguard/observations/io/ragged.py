"""CF's ragged arrays: which element of one dimension each element of another belongs to."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import xarray as xr

type Variables = dict[Hashable, xr.Variable]

# CF 1.6 and its drafts mark each kind by an attribute, a standard name, or the name itself.
COUNT_MARKS = ("sample_dimension", "ragged_row_count", "ragged_rowsize", "rowsize", "row_size")
INDEX_MARKS = (
    *("instance_dimension", "ragged_parent_index", "ragged_parentindex", "parent_index"),
    *("stationindex", "station_index"),
)


@dataclass(frozen=True)
class RaggedIndex:
    """The variable `name` gives each element its `index` along `parent`, or -1 for none."""

    name: Hashable
    parent: Hashable
    index: np.ndarray


def find_ragged_indices(
    variables: Variables, places: Iterable[Hashable]
) -> dict[Hashable, RaggedIndex]:
    """Find each index, by the dimension of its elements. `places` are the latitude's dimensions."""
    sizes = {dim: size for v in variables.values() for dim, size in v.sizes.items()}
    ragged = {}
    for name, variable in variables.items():
        if variable.ndim != 1 or variable.dtype.kind not in "fiu":
            continue
        (own,), values = variable.dims, np.nan_to_num(variable.values, nan=-1).astype(int)
        others = [dim for dim in sizes if dim != own]
        if (named := _marked(name, variable, COUNT_MARKS)) is not None:
            counts = values.clip(0)
            fitting = [dim for dim in others if sizes[dim] == counts.sum()]
            # A file may name the wrong dimension, while its counts fit just one other.
            timed = {d for v in variables.values() if v.dtype.kind == "M" for d in v.dims} - {own}
            wrong = named not in timed and len(fitting) == 1 and fitting[0] in timed
            for child in [named] if named in sizes and not wrong else fitting[:1]:
                ragged[child] = RaggedIndex(name, own, _from_counts(name, counts, child, variables))
        elif (named := _marked(name, variable, INDEX_MARKS)) is not None:
            for parent in [named] if named in sizes else [d for d in places if d != own][:1]:
                ragged[own] = RaggedIndex(
                    name, parent, _checked(name, values, parent, sizes[parent])
                )
    return ragged


def _marked(name: Hashable, variable: xr.Variable, marks: tuple[str, ...]) -> str | None:
    """Return the dimension that a mark names, which may be empty, or None if there is no mark."""
    for key, value in variable.attrs.items():
        if str(key).lower().removeprefix("cf:").removeprefix("cf\\:").removeprefix("cf_") in marks:
            return str(value).strip()
    names = (str(name), str(variable.attrs.get("standard_name")))
    return "" if any(text.lower() in marks for text in names) else None


def _from_counts(
    name: Hashable, counts: np.ndarray, child: Hashable, variables: Variables
) -> np.ndarray:
    along = [v for v in variables.values() if child in v.dims]
    size, total = along[0].sizes[child], int(counts.sum())
    spare = (v.isel({child: slice(total, None)}) for v in along if v.dtype.kind in "fM")
    if total > size or any(bool(rest.notnull().any()) for rest in spare):
        raise ValueError(
            f"The ragged array's counts {name!r} add up to {total}, but {child!r} has {size} "
            "elements, as after selecting from it. Pass the whole file, or select from the table "
            "that read_observations makes of it."
        )
    return np.pad(np.repeat(np.arange(len(counts)), counts), (0, size - total), constant_values=-1)


def _checked(name: Hashable, index: np.ndarray, parent: Hashable, size: int) -> np.ndarray:
    if index.max(initial=0) == size and not (index == 0).any():
        return np.maximum(index - 1, -1)  # It counts from one, as Fortran does.
    if index.max(initial=0) >= size:
        raise ValueError(
            f"The ragged array's index {name!r} reaches {index.max()}, but {parent!r} has {size} "
            "elements, as after selecting from it. Pass the whole file, or select from the table "
            "that read_observations makes of it."
        )
    return np.maximum(index, -1)


def taken(variable: xr.Variable, dim: Hashable, new: Hashable, index: np.ndarray) -> xr.Variable:
    """Take the elements `index` of `dim`, along `new`. They are missing where `index` is -1."""
    if not variable.sizes[dim]:
        variable = variable.pad({dim: (0, 1)})
    result = variable.isel({dim: xr.Variable([new], index)})
    if (index >= 0).all():
        return result
    present, text = xr.Variable([new], index >= 0), isinstance(variable.values.flat[0], str)
    result = result.where(present, "") if text else result.where(present)
    return xr.Variable(result.dims, result.values, variable.attrs, variable.encoding)


def inherited(
    variables: Variables, ragged: Mapping[Hashable, RaggedIndex], dims: Iterable[Hashable]
) -> Variables:
    """Repeat the variables of the ancestors of `dims` for each of their descendants."""
    result = dict(variables)
    for dim in dims:
        indexing, visited = ragged.get(dim), {dim}
        while indexing and indexing.parent not in visited:
            for name, variable in result.items():
                if indexing.parent in variable.dims and dim not in variable.dims:
                    result[name] = taken(variable, indexing.parent, dim, indexing.index)
            visited.add(indexing.parent)
            if above := ragged.get(indexing.parent):
                index = np.where(indexing.index < 0, -1, above.index[indexing.index])
                above = RaggedIndex(above.name, above.parent, index)
            indexing = above
    return result


def on_one_sample_dimension(
    variables: Variables, ragged: Mapping[Hashable, RaggedIndex], placed: Iterable[Hashable]
) -> Variables:
    """Merge sample dimensions, where each variable has its own but only one has a depth or time.

    `placed` are the dimensions that have either. Another's features must be as long, or empty.
    """
    result, placed = dict(variables), [dim for dim in placed if dim in ragged]
    for dim, indexing in ragged.items():
        siblings = [other for other in placed if ragged[other].parent == indexing.parent]
        if dim in placed or not siblings:
            continue
        target = ragged[siblings[0]].index
        size = 2 + max(target.max(initial=0), indexing.index.max(initial=0))
        own, theirs = (np.bincount(i + 1, minlength=size)[1:] for i in (indexing.index, target))
        if ((own == theirs) | (own == 0)).all():
            source = np.full(len(target), -1)
            source[(target >= 0) & (own[target] > 0)] = np.arange(own.sum())
            for name in (name for name, variable in variables.items() if dim in variable.dims):
                result[name] = taken(variables[name], dim, siblings[0], source)
    return result
