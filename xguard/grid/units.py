"""Conversion between units, by UDUNITS."""

import math
import re
from typing import Any

from cf_units import Unit

# UDUNITS rejects these spellings, or reads them as something else: "mb" is a millibarn.
ALIASES = {
    "mb": "hPa",
    "psu": "1e-3",
    "pss-78": "1e-3",
    "gpm": "m",
    "kt": "knot",
    "kts": "knot",
    "kn": "knot",
    "mph": "mile/hour",
    "kph": "km/hour",
    "(0 - 1)": "1",
    "fraction": "1",
    "m of water equivalent": "m",
}
TEMPERATURE = re.compile(r"(?:deg(?:rees?)?\.?|°|º)?[ _]?(c|f|k|cel[cs]ius|fahrenheit|kelvins?)")
SCALES = {"c": "degC", "f": "degF", "k": "K"}
WATER_DENSITY = "1000 kg m-3"

DIFFERENCE = re.compile(r"anomaly|difference|change_over_time|standard_error")
SPREAD_METHODS = re.compile(r": *(?:range|standard_deviation)\b")
SALINITY = re.compile(r"(?i).*salin.*|so|sos|sss|p?sal|salt|psal_adjusted")
# Practical salinity has no units, and files spell that in all of these ways.
PRACTICAL = re.compile(r"(?i)1|1e-0*3|0?\.001|psu|pss.?(78)?|ppt|‰|g ?(/kg|kg-1)")
# A ratio of two like units is a plain number to UDUNITS, whatever it is a ratio of.
RATIO = re.compile(r"([^\s/]+?)\s*/\s*(\S+)|(\S+?)[\s.*]+([a-zµμ]+)(?:\^|\*\*)?-(\d)")
FRACTIONS = {"kg": "mass", "mol": "mole", "m3": "mole"}


def conversion_between(source: Any, target: Any, what: str) -> tuple[float, float]:
    """Return the factor and offset between two variables, by all that their attributes say.

    A temperature difference takes no offset, salinity is the same under all its spellings, and a
    fraction by mass is not one by moles.
    """
    pair, units = (source, target), [v.attrs.get("units") for v in (source, target)]
    bases = [fraction_basis(variable) for variable in pair]
    if all(bases) and bases[0] != bases[1]:
        raise ValueError(
            f"{what} is a {bases[0]} fraction ({units[0]}), where a {bases[1]} fraction "
            f"({units[1]}) is needed. Convert it by the ratio of molar masses or densities, and "
            "set its 'units' and 'standard_name' to match."
        )
    if any(map(_is_salinity, pair)):
        units = ["1e-3" if PRACTICAL.fullmatch(str(each).strip()) else each for each in units]
    factor, offset = conversion(units[0], units[1], what)
    differences = [_is_difference(variable) for variable in pair]
    if set(differences) == {True, False}:
        raise ValueError(
            f"{what} and its counterpart differ in 'units_metadata': one is a temperature, and one "
            "a difference of temperatures. Give both as values, or both as anomalies."
        )
    return factor, 0.0 if any(differences) else offset


def _is_difference(variable: Any) -> bool | None:
    """Say whether a temperature is a difference of two, or None if its attributes do not."""
    attrs = variable.attrs
    if not is_temperature(attrs.get("units")):
        return None
    if stated := re.search(
        r"temperature: *(difference|on_scale)", str(attrs.get("units_metadata"))
    ):
        return stated[1] == "difference"
    named = DIFFERENCE.search(str(attrs.get("standard_name")))
    return True if named or SPREAD_METHODS.search(str(attrs.get("cell_methods"))) else None


def _is_salinity(variable: Any) -> bool:
    names = (
        getattr(variable, "name", None),
        *map(variable.attrs.get, ("standard_name", "long_name")),
    )
    spelt = str(variable.attrs.get("units")).lower().startswith(("psu", "pss"))
    return spelt or any(SALINITY.fullmatch(str(name)) for name in names)


def fraction_basis(variable: Any) -> str | None:
    """Say whether a fraction is by "mass" or by "mole", which for a gas is by volume."""
    units, standard = (
        str(variable.attrs.get(key, "")).strip() for key in ("units", "standard_name")
    )
    if ratio := RATIO.fullmatch(units):
        above, below = ratio[1] or ratio[3], ratio[2] or ratio[4] + ratio[5]
        for unit, basis in FRACTIONS.items():
            if converts(above, unit) and converts(below, unit):
                return basis
    if named := re.match(r"(mass|mole|volume)_fraction", standard):
        return "mass" if named[1] == "mass" else "mole"
    # Parts per million or billion of a gas are by volume, unless something says otherwise.
    return "mole" if re.fullmatch(r"(?i)pp[mb]v?|pptv", units) else None


def conversion(source: str | None, target: str | None, what: str) -> tuple[float, float]:
    """Return the factor and offset that take `what` from `source` to `target` units.

    Differences, such as errors, take the factor alone. Missing units are taken to be the other's.
    """
    if not source or not target or source == target:
        return 1.0, 0.0
    try:
        old, new = _parse(source), _parse(target)
        offset = old.convert(0.0, new)
        factor = (old.convert(1024.0, new) - offset) / 1024
        # UDUNITS also converts logarithms and reciprocals, which no factor and offset can.
        if not math.isclose(old.convert(1.0, new), offset + factor, rel_tol=1e-6):
            raise ValueError("the conversion is not linear")
        return factor, offset
    except ValueError as error:
        raise ValueError(
            f"{what} has units {source!r}, which do not convert to {target!r} by a factor and an "
            "offset. Correct its 'units' attribute, or convert the values yourself and set it."
        ) from error


def converts(source: str | None, target: str | None) -> bool:
    try:
        return _parse(source).is_convertible(_parse(target))
    except ValueError:
        return False


def as_water(units: str | None) -> tuple[float, bool] | None:
    """Return the factor to metres of water or to metres a second, and whether it is the latter."""
    for density in ("1", WATER_DENSITY):
        for target, rate in (("m", False), ("m s-1", True)):
            if converts(units, f"({target}) ({density})"):
                return _parse(units).convert(1.0, Unit(target) * Unit(density)), rate
    return None


def is_temperature(units: str | None) -> bool:
    return converts(units, "K")


def _parse(units: str | None) -> Unit:
    text = str(units).strip()
    if scale := TEMPERATURE.fullmatch(text.lower()):
        return Unit(SCALES[scale[1][0]])
    # Only its case tells a decibar from a decibel.
    return Unit("dbar" if text == "db" else ALIASES.get(text.lower(), text if units else None))
