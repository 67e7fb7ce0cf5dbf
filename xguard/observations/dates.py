"""Dates as people write them."""

import numpy as np
import pandas as pd

DAY_AND_MONTH = r"^(\d{1,2})([./-])(\d{1,2})[./-](\d{4})\b,?(.*)$"
NAMED_MONTH = r"(?i)(?=.*\b\d{4}\b).*(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
REMEDY = "Write them as 2014-01-31T12:00, or parse them with pandas.to_datetime and their format."


def parse_dates(values: np.ndarray | pd.Series) -> np.ndarray:
    """Text or date objects as datetime64 in UTC. A time without a zone is in UTC."""
    codes, unique = pd.factorize(values)
    text = pd.Series(np.asarray(unique, object)).astype(str).str.strip()
    text = text.mask(text.str.lower().isin(["", "na", "n/a", "nan", "nat", "null", "none"]))
    text = _year_first(text.str.replace(r"\s*UTC$", "Z", regex=True))
    text = text.str.replace(r"^(\d{8})(\d{4})$", r"\1T\2", regex=True)
    dates = pd.to_datetime(text, format="ISO8601", utc=True, errors="coerce").dt.as_unit("us")
    plain = text.str.match(r"\d{4}[./-]\d", na=False) | text.str.match(NAMED_MONTH, na=False)
    if (others := dates.isna() & plain).any():
        dates[others] = pd.to_datetime(text[others], format="mixed", utc=True, errors="coerce")
    if (unread := dates.isna() & text.notna()).any():
        raise ValueError(f"The observations' time {unique[unread.argmax()]!r} is no date. {REMEDY}")
    return np.append(dates.dt.tz_convert(None).to_numpy(), np.datetime64("NaT"))[codes]


def _year_first(text: pd.Series) -> pd.Series:
    """Dates that end in the year, turned round if some of them show which number is the day."""
    parts = text.astype(object).str.extract(DAY_AND_MONTH).dropna()
    if parts.empty:
        return text
    first, second = parts[0].astype(int), parts[2].astype(int)
    day_first, month_first = (first > 12).any() or (parts[1] == ".").all(), (second > 12).any()
    if day_first == month_first and (first != second).any():
        example = text[(first != second).idxmax()]
        raise ValueError(
            f"The observations' times, such as {example!r}, do not show whether the day or the "
            f"month comes first. {REMEDY}"
        )
    day, month = (parts[0], parts[2]) if day_first else (parts[2], parts[0])
    turned = parts[3] + "-" + month.str.zfill(2) + "-" + day.str.zfill(2) + parts[4]
    return turned.reindex(text.index).fillna(text)
