"""Conversion between units, by UDUNITS."""

from cf_units import Unit

# Spellings that UDUNITS rejects, or reads as something else: "C" is a coulomb, "mb" a millibarn.
ALIASES = {
    "c": "degC",
    "deg c": "degC",
    "degrees c": "degC",
    "degrees celsius": "degC",
    "f": "degF",
    "deg f": "degF",
    "degrees f": "degF",
    "deg k": "K",
    "mb": "hPa",
    "psu": "1e-3",
    "gpm": "m",
}


def conversion(source: str | None, target: str | None, what: str) -> tuple[float, float]:
    """The factor and offset that take `what` from `source` to `target` units.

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


def is_temperature(units: str | None) -> bool:
    try:
        return _parse(units).is_convertible("K")
    except ValueError:
        return False


def _parse(units: str | None) -> Unit:
    return Unit(ALIASES.get(str(units).strip().lower(), units))
