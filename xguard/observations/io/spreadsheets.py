"""CSV files, as data centres and spreadsheets save them."""

import csv
import re
from collections.abc import Collection, Hashable
from io import BytesIO
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from xguard.arguments import listed
from xguard.grid.axes import NAMES
from xguard.observations.io.dataframes import (
    TIME_PARTS,
    UNREAD,
    names_time,
    split_header,
)
from xguard.observations.io.readers import READERS
from xguard.observations.io.roles import is_label_name

DELIMITERS = ",;\t| "
SAMPLE = 300  # The header is sought in this many lines.
MISSING = r"(?i)|#?n[./]?a\.?|nan|null|none|missing|mm?|--?|\?"
SENTINELS = (-999, -999.9, -999.99, -9999, -9999.9, -9999.99, -99999)
TOTALS = ("total", "totals", "sum", "average", "mean")
MOSTLY = 0.5  # A column is meant as numbers if this share of its cells is.
GROUPED = r"[-+]?[1-9]\d{{0,2}}(?:{0}\d{{3}})+(?:{1}\d+)?"
# This matches a number or a date, and no name or units.
DATUM = r"(?:[-+.]?\d+\D\d|[-+.]?\d\d)[^ ]*(?: \d.*)?|\d+ \w+ \d{4}.*|[02-9]"
WITH_UNITS = r"[-+]?\d+[.,]\d+ ?[a-zA-Z°%µ/]{1,6}"
COMPASS = r"(?i)^([\d.,]+) ?°? ?([NSEW])$"


@READERS.register(".csv", ".tsv", ".txt")
def read_csv(path: Path, text: Collection[Hashable]) -> pd.DataFrame:
    return parse_table(path, path, text)


def parse_table(source: Path | bytes, path: Path, text: Collection[Hashable]) -> pd.DataFrame:
    """Read the text of the file at `path`, with units from each header or the row under it."""
    sample = _read(
        source, path, sep="\x1f", quoting=csv.QUOTE_NONE, nrows=SAMPLE, names=[0], dtype=str
    )
    lines = sample[0].fillna("").tolist()
    row, delimiter = _find_header(path, lines)
    names, skipped = _cells(lines[row], delimiter), row + 1
    header = list(names)
    below = _cells(lines[skipped], delimiter) if skipped < len(lines) else []
    if any(below) and not any(re.fullmatch(DATUM, cell) for cell in below):
        pairs = zip(names, below + [""] * len(names), strict=False)
        names, skipped = [_with_units(name, units.strip("[]()")) for name, units in pairs], row + 2
    if twice := {name for name in names if name and names.count(name) > 1}:
        raise ValueError(f"{path} has several columns named {listed(twice)}. Rename them.")

    commas = delimiter != "," and any(re.search(r"\d,\d", line) for line in lines[skipped:])
    short = [split_header(name)[0] for name in names]
    labels = [i for i, name in enumerate(short) if name in text or is_label_name(name)]
    frame = _read(
        source,
        path,
        sep=r"\s+" if delimiter == " " else delimiter,
        skiprows=skipped,
        names=range(len(names) + 1),
        dtype=str if commas else dict.fromkeys(labels, str),
    )
    frame.index += skipped + 1  # The index then holds line numbers, for messages.
    frame = _without_remarks(frame, header)
    if frame[len(names)].notna().any():
        raise ValueError(
            f"Line {frame[len(names)].first_valid_index()} of {path} has more cells than the "
            f"header. Put quotes round any that hold {delimiter!r}, such as a decimal comma."
        )
    frame = frame.iloc[:, :-1].set_axis(names, axis=1).drop(columns="", errors="ignore")
    values = [name for i, name in enumerate(names) if name and i not in labels]
    written = {n: _tidied(frame[n]) for n in values if frame[n].dtype.kind not in "fiu"}
    decimal = _decimal_mark(list(written.values()), points=len(written) < len(values))
    unread: dict[str, dict[str, str]] = {}
    for name, cells in written.items():
        numbers, fault = _numbers(cells, decimal, f"{name!r} in {path}")
        frame[name] = frame[name] if numbers is None else numbers
        if fault and _places_rows(split_header(name)[0]):
            raise ValueError(fault)
        unread |= {name: {UNREAD: fault}} if fault else {}  # It matters only if the column is used.
    frame = frame.assign(**{name: _without_sentinels(frame[name]) for name in values})
    frame.attrs = unread
    return frame


def _with_units(header: str, below: str) -> str:
    name, own = split_header(header)
    if own and (other := split_header(f"{name} [{below}]")[1]) not in (own, None):
        raise ValueError(f"The column {header!r} has {other!r} under it. Keep one of these units.")
    return f"{name} [{below}]" if name and below and not own else header


def _places_rows(name: str) -> bool:
    placing = (*NAMES["latitude"], *NAMES["longitude"], "x", "y")
    parts = any(re.fullmatch(pattern, name) for pattern in TIME_PARTS.values())
    return parts or names_time(name) or name.lower() in placing


def _read(source: Path | bytes, path: Path, **options: Any) -> pd.DataFrame:
    try:
        return pd.read_csv(
            BytesIO(source) if isinstance(source, bytes) else source,
            header=None,
            encoding="utf-8-sig",
            keep_default_na=False,
            na_values=[""],
            skip_blank_lines=False,
            skipinitialspace=True,
            low_memory=False,
            **options,
        )
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Save it as CSV UTF-8.") from error
    except pd.errors.ParserError as error:
        raise ValueError(
            f"{path} is not a table: {str(error).strip()}. Give every row the header's cells, with "
            "quotes round any that hold the delimiter."
        ) from error


def _cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line.lstrip("# ")], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _find_header(path: Path, lines: list[str]) -> tuple[int, str]:
    """Find the first of the widest lines that name a time or a place, and its delimiter."""
    found = {}
    for (row, line), delimiter in product(enumerate(lines), DELIMITERS):
        cells = [cell for cell in _cells(line, delimiter) if cell]
        known = any(_places_rows(split_header(cell)[0]) for cell in cells)
        if len(cells) > 2 and (known or not any(re.fullmatch(DATUM, cell) for cell in cells)):
            found[row, delimiter] = known, delimiter != " ", len(cells)
    if not found:
        raise ValueError(f"{path} has no header. Begin it with one such as time,lat,lon,tas.")
    return max(found, key=found.__getitem__)


def _without_remarks(frame: pd.DataFrame, header: list[str]) -> pd.DataFrame:
    """Drop comments, totals, and the header where files were joined."""
    if frame[0].dtype.kind in "fiu":
        return frame
    first = frame[0].astype("category")
    cells = first.cat.categories.astype(str).str.strip(" \ufeff")
    marked = first.cat.categories[cells.str.startswith("#") | (cells == (header[0] or None))]
    remarks = first.isin(marked) & (frame.iloc[:, -2].isna() | (frame[1] == header[1]))
    totals = first.isin(first.cat.categories[cells.str.lower().isin(TOTALS)])
    remarks |= totals & frame.iloc[:, :-1].isna().any(axis=1)
    return frame[~remarks] if remarks.any() else frame


def _tidied(column: pd.Series) -> pd.Series:
    cells = column.dropna().astype(str).str.strip().str.replace("−", "-")
    cells = cells.str.replace(r"(?<=\d)[\s'](?=\d{3}\b)|°$", "", regex=True)
    cells = cells.str.replace(COMPASS, lambda m: "-" * (m[2] in "SWsw") + m[1], regex=True)
    return cells[~cells.str.fullmatch(MISSING)]


def _decimal_mark(columns: list[pd.Series], *, points: bool) -> str | None:
    """Find the decimal mark, if a cell shows it or a column was read with `points`."""

    def shows(mark: str, other: str) -> bool:
        decimal = rf"[-+]?[\d{other}]*{mark}\d+(?:[eE][-+]?\d+)?"
        grouped = GROUPED.format(mark, other)
        return any((c.str.fullmatch(decimal) & ~c.str.fullmatch(grouped)).any() for c in columns)

    if shows(",", r"\."):
        return ","
    return "." if points or shows(r"\.", ",") else None


def _numbers(cells: pd.Series, decimal: str | None, where: str) -> tuple[pd.Series | None, str]:
    """Parse a column of numbers, or give None for one of text. Also describe any fault in it."""
    if decimal == ",":
        unsure = cells.str.fullmatch(GROUPED.format(r"\.", "x"))
        grouped = cells.str.fullmatch(GROUPED.format(r"\.", ",")) & ~unsure
        plain = cells.mask(grouped, cells.str.replace(".", "")).str.replace(",", ".")
    else:
        grouped = cells.str.fullmatch(GROUPED.format(",", r"\."))
        unsure = grouped & (decimal is None)
        plain = cells.mask(grouped, cells.str.replace(",", ""))
    numbers = pd.to_numeric(plain, errors="coerce").astype(float)
    if unsure.any():
        return numbers, (
            f"Line {unsure.idxmax()} of {where} has {cells[unsure.idxmax()]!r}, whose mark may "
            "separate thousands or decimals. Save the numbers with a decimal point alone."
        )
    if len(cells) and (numbers.notna() | cells.str.fullmatch(WITH_UNITS)).mean() < MOSTLY:
        return None, ""
    if (unread := numbers.isna()).any():
        return numbers, (
            f"Line {unread.idxmax()} of {where} has {cells[unread.idxmax()]!r} among numbers. "
            "Replace it by a number, or leave the cell empty."
        )
    return numbers, ""


def _without_sentinels(column: pd.Series) -> pd.Series:
    if column.dtype.kind not in "fi" or not (marked := np.isin(column, SENTINELS)).any():
        return column
    return column if (column[~marked] < max(SENTINELS) / 2).any() else column.mask(marked)
