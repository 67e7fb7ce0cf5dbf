"""Quality flags: which values their provider, or the user, calls good."""

import re
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Literal

import numpy as np
import pandas as pd
import xarray as xr

from xguard.arguments import listed

type Flags = Collection[int | str] | Literal["all"]
type GoodFlags = Flags | Mapping[Hashable, Flags] | None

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


FLAG_SUFFIX = (
    r"[_ ](?:qc|q_?flags?|flags?|qc_flags?|quality|quality_control|quality_flags?|qc_agg|qartod\w*"
    r"|attributes)"
)
GENERAL_FLAGS = (
    *("qc", "flag", "qc_flag", "qflag", "q_flag", "q-flag", "qc_agg", "quality", "quality_flag"),
    "quality_level",
)
# QARTOD's flags have these meanings, which tables seldom repeat.
QARTOD = {"1": "pass", "2": "not_evaluated", "3": "suspect", "4": "fail", "9": "missing"}


def is_flag_name(name: Hashable) -> bool:
    text = str(name).lower()
    return text in GENERAL_FLAGS or re.fullmatch(f".+{FLAG_SUFFIX}", text) is not None


def holds_codes(variable: xr.Variable) -> bool:
    """Return whether a measurement lists codes among its values, as a field of sea ice does."""
    attrs = variable.attrs
    standard = str(attrs.get("standard_name", ""))
    measured = str(attrs.get("units", "")) not in ("", "1", "none", "N/A")
    measured |= "scale_factor" in variable.encoding or "fraction" in standard
    return "flag_values" in attrs and measured and not standard.endswith("flag")


def is_flag(name: Hashable, variable: xr.Variable) -> bool:
    standard = str(variable.attrs.get("standard_name", ""))
    described = {"flag_values", "flag_masks", "flag_meanings"} & set(variable.attrs)
    coded = bool(described) and not holds_codes(variable)
    return coded or standard.endswith("_flag") or is_flag_name(name)


def ancillary(ds: xr.Dataset, name: Hashable) -> list[Hashable]:
    text = str(ds.variables[name].attrs.get("ancillary_variables", ""))
    return [other for other in re.split(r"[,\s]+", text) if other in ds.variables]


def named_after(ds: xr.Dataset, stems: Sequence[Hashable], suffix: str) -> list[Hashable]:
    pattern = f"(?i)(?:{'|'.join(re.escape(str(stem)) for stem in stems)}){suffix}"
    return [name for name in ds.variables if re.fullmatch(pattern, str(name))]


def flags_of(ds: xr.Dataset, owners: Sequence[Hashable]) -> list[Hashable]:
    """Find the flags of these `owners`, and those that are for every variable."""
    found = [other for owner in owners if owner in ds.variables for other in ancillary(ds, owner)]
    found += named_after(ds, owners, FLAG_SUFFIX)
    found += [other for other in ds.variables if str(other).lower() in GENERAL_FLAGS]
    return [other for other in dict.fromkeys(found) if is_flag(other, ds.variables[other])]


def usable_under(name: Hashable, attrs: dict, flag: xr.Variable) -> xr.Variable:
    """Judge a grid's `flag` by the meanings in its `attrs` alone, so that it may stay lazy."""
    if "flag_meanings" not in attrs:
        raise ValueError(
            f"The grid's flag {name!r} does not say what its values mean. Mask the bad values "
            f"and drop it, as in ds.where(ds[{name!r}] == 0).drop_vars({name!r})."
        )

    def judged(values: np.ndarray) -> np.ndarray:
        codes, unique = pd.factorize(values.ravel())
        accepted = acceptance([as_text(value) for value in unique], name, attrs, None, 0)
        return np.array([*accepted, True])[codes].reshape(values.shape)

    return xr.apply_ufunc(judged, flag, dask="parallelized", output_dtypes=[bool])


def as_text(value: object) -> str:
    text = (value.decode() if isinstance(value, bytes) else str(value)).strip().lower()
    return text.removesuffix(".0")


def _listed_in(attrs: dict, key: str) -> list[str]:
    given = attrs.get(key, [])
    words = re.split(r"[,\s]+", given.strip()) if isinstance(given, str) else np.ravel(given)
    return [re.sub(r"(?<=\d)b$", "", as_text(word)) for word in words]


def acceptance(
    values: list[str], flag: Hashable, attrs: dict, chosen: Flags | None, kinds: int
) -> list[bool]:
    words = _listed_in(attrs, "flag_meanings")
    meaning = dict(zip(_listed_in(attrs, "flag_values"), words, strict=False))
    if re.search("qartod|qc_agg", str(flag).lower()) and set(values) <= {"", *QARTOD}:
        meaning = meaning or QARTOD
    if str(flag).lower().endswith("attributes") and chosen is None:
        # Archives join several flags by commas, and the second is set if a check failed.
        return [not [*value.split(","), ""][1].strip() for value in values]
    if chosen is not None:
        wanted = {"", *map(as_text, chosen)}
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
