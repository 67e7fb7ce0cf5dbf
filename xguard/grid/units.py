"""Conversion between units, by UDUNITS."""

import re

from cf_units import Unit

# UDUNITS rejects these spellings, or reads them as something else: "mb" is a millibarn.
ALIASES = {
    "mb": "hPa",
    "psu": "1e-3",
    "pss-78": "1e-3",
    "gpm": "m",
    "db": "dbar",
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


def conversion(source: str | None, target: str | None, what: str) -> tuple[float, float]:
    """Return the factor and offset that take `what` from `source` to `target` units.

    Differences, such as errors, take the factor alone. Missing units are taken to be the other's.
    """
    if not source or not target or source == target:
        return 1.0, 0.0
    try:
        old, new = _parse(source), _parse(target)
        offset = old.convert(0.0, new)
        return (old.convert(1024.0, new) - offset) / 1024, offset
    except ValueError as error:
        raise ValueError(
            f"{what} has units {source!r}, which do not convert to {target!r}. Correct its "
            "'units' attribute, or convert the values yourself and set it."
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
    return Unit(ALIASES.get(text.lower(), text if units else None))
