"""The one reader of users' data files, for batch jobs, evaluation, calibration and training."""

from polyrail.rows.columns import Columns, Row, describe, structured
from polyrail.rows.files import SUFFIXES, PlainText, RowFile, open_rows

__all__ = [
    "SUFFIXES",
    "Columns",
    "PlainText",
    "Row",
    "RowFile",
    "describe",
    "open_rows",
    "structured",
]
