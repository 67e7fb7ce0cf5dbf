"""Directions, which wrap. A state holds the cosine and the sine of one, as two channels."""

import math
import re
from typing import Any

import numpy as np
import xarray as xr

NAME = re.compile(r"mwd|mdww|mdts|wdir|wd|dd|drct|vmdr|wdir10m?|dir|.*_dir")
DEGREES = re.compile(r"(arc)?deg(ree)?s?([ _]?(true|t|n|north))?|°")


def full_turn(variable: xr.DataArray) -> float | None:
    """Return a whole turn in the units of a direction, or None for any other variable."""
    attrs, name = variable.attrs, str(variable.name).lower()
    words = f"{name} {attrs.get('standard_name', '')} {attrs.get('long_name', '')}".lower()
    named = NAME.fullmatch(name) or re.search(r"direction(?!al)|heading|bearing", words)
    if not named or re.search(r"spread|width|deviation|error|anomal|bias|differ", words):
        return None
    return turn_in(attrs.get("units"))


def turn_in(units: object) -> float | None:
    text = str(units).strip().lower()
    return 360.0 if DEGREES.fullmatch(text) else math.tau if text.startswith("rad") else None


def components(angles: Any, turn: float) -> tuple[Any, Any]:
    return np.cos(angles * (math.tau / turn)), np.sin(angles * (math.tau / turn))


def angle(cosine: Any, sine: Any, turn: float) -> Any:
    """Undo `components`, to an angle from zero to a whole `turn`."""
    return np.arctan2(sine, cosine) * (turn / math.tau) % turn


def nearest_to(angles: Any, target: Any, turn: float) -> Any:
    """Add whole turns to `angles`, so that they lie within half a turn of `target`."""
    return target + (angles - target + turn / 2) % turn - turn / 2
