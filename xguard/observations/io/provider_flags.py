"""Quality flags: which values their provider, or the user, calls good."""

import re
from collections.abc import Collection, Hashable, Mapping
from typing import Literal, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from xguard.arguments import listed
from xguard.observations.io.roles import flag_variables

Flags: TypeAlias = Collection[int | str] | Literal["all"]
GoodFlags: TypeAlias = Flags | Mapping[Hashable, Flags] | None

BAD = re.compile(
    r"bad|fail|fault|suspect|suspicious|doubt|question|dubious|erroneous|invalid|reject|wrong|spike"
    r"|missing|no_data|worst|poor|low_quality|out(side|_of)|nonfunctional|not_(good|ok|valid)"
    r"|incorrect|unaccept|inconsistent"
)
GOOD = re.compile(r"good|pass|accept|valid|correct|best|excellent|approved|^ok$")
UNJUDGED = re.compile(
    r"no_q|not_(eval|check|test|app)|un(known|check|test)|chang|modif|interpol|estimat|nominal|adjust"
)
OCEAN_TABLE = re.compile(r"(?i)(argo|oceansites|ego|copernicus).* table 2$")
OCEAN_GOOD = ("0", "1", "2", "5", "8")


def passes(ds: xr.Dataset, name: Hashable, good: GoodFlags) -> xr.Variable:
    """Return whether all flags accept each value of `name`. A flag that is blank does."""
    accepted = xr.Variable((), True)
    for flag in flag_variables(ds, name):
        chosen = good.get(flag, good.get(name)) if isinstance(good, Mapping) else good
        if isinstance(chosen, str) and chosen == "all":
            continue
        variable = ds.variables[flag]
        codes, unique = pd.factorize(variable.values.ravel())
        codes = codes.reshape(variable.shape)
        present = ds.variables[name].notnull()
        in_use = present.any([dim for dim in present.dims if dim not in variable.dims])
        kinds = len(np.unique(codes[in_use.set_dims(variable.sizes).values]))
        accepts_value = _acceptance(
            [_text(value) for value in unique], flag, variable.attrs, chosen, kinds
        )
        accepted = accepted & xr.Variable(variable.dims, np.array([*accepts_value, True])[codes])
    return accepted


def require_flags(parts: list[xr.Dataset], good: GoodFlags) -> None:
    """Refuse a choice of flags that applies to nothing, since it would let bad values in."""
    lists = good.values() if isinstance(good, Mapping) else [] if good is None else [good]
    if not all(isinstance(f, Collection) and (not isinstance(f, str) or f == "all") for f in lists):
        raise ValueError(f"good_flags={good!r}: give a list such as [1, 2], or 'all'.")
    flags = {name: flag_variables(part, name) for part in parts for name in part.data_vars}
    known = {n for name, own in flags.items() if own for n in (name, *own)}
    if isinstance(good, Mapping) and (stray := set(good) - known):
        raise ValueError(
            f"good_flags= names {listed(stray)}, but the flags and their variables are "
            f"{listed(sorted(known, key=str))}. Use those."
        )
    if parts and lists and not known:
        raise ValueError(
            "good_flags= is given, but the observations have no flags. Name each like 'tas_qc', or "
            "list it in its variable's attribute 'ancillary_variables'."
        )


def _text(value: object) -> str:
    text = (value.decode() if isinstance(value, bytes) else str(value)).strip().lower()
    return text.removesuffix(".0")


def _listed_in(attrs: dict, key: str) -> list[str]:
    given = attrs.get(key, [])
    words = re.split(r"[,\s]+", given.strip()) if isinstance(given, str) else np.ravel(given)
    return [re.sub(r"(?<=\d)b$", "", _text(word)) for word in words]


def _acceptance(
    values: list[str], flag: Hashable, attrs: dict, chosen: Flags | None, kinds: int
) -> list[bool]:
    words = _listed_in(attrs, "flag_meanings")
    meaning = dict(zip(_listed_in(attrs, "flag_values"), words, strict=False))
    if chosen is not None:
        wanted = {"", *map(_text, chosen)}
        return [value in wanted or meaning.get(value) in wanted for value in values]
    if masks := [int(mask) for mask in _listed_in(attrs, "flag_masks")]:
        settings = [int(value) for value in _listed_in(attrs, "flag_values")] or masks
        bad = [
            (m, s) for m, s, word in zip(masks, settings, words, strict=False) if BAD.search(word)
        ]
        return [not value or all(int(value) & m != s for m, s in bad) for value in values]
    if not meaning and OCEAN_TABLE.search(str(attrs.get("conventions", "")).strip()):
        return [value in ("", *OCEAN_GOOD) for value in values]

    meaning = meaning or {v: v for v in values if BAD.search(v) or GOOD.search(v)}
    if kinds > 1 and not meaning:
        raise ValueError(
            f"The flag {flag!r} holds {listed(sorted(values)[:10])}, and does not say what they "
            f"mean. List the good ones, as in good_flags={{{flag!r}: [{min(values)!r}]}}, or give "
            "good_flags='all'."
        )
    # Where one meaning is "good", any other fault that a flag names is a fault too.
    graded = any(GOOD.search(word) and not BAD.search(word) for word in meaning.values())

    def accepts(word: str) -> bool:
        return not BAD.search(word) and bool(
            not graded or GOOD.search(word) or UNJUDGED.search(word)
        )

    return [not value or accepts(meaning.get(value, value)) for value in values]
