"""Reads users' files of texts: CSV, JSON Lines or plain lines, gzipped or not."""

import csv
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import charset_normalizer

from gta_server.errors import SetupError

ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
DELIMITERS = ",;\t|"
MAX_TITLE_ROWS = 20
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv")
DATA_SUFFIXES = (*JSON_SUFFIXES, *TABLE_SUFFIXES, ".txt")
FORMULA_SIGNS = ("=", "+", "-", "@")
_SURROGATE = re.compile("[\ud800-\udfff]")
LABELS = {
    **dict.fromkeys(("1", "1.0", "1,0", "true", "yes", "toxic"), "toxic"),
    **dict.fromkeys(("0", "0.0", "0,0", "false", "no", "clean"), "clean"),
}


@dataclass(frozen=True)
class Record:
    """One row of a file, with lower-case field names."""

    path: Path
    line: int
    fields: dict[str, Any]

    @property
    def text(self) -> str:
        text = self.fields.get("text")
        if not isinstance(text, str):
            raise self.error('there is no "text" string')
        if _SURROGATE.search(text):
            raise self.error("the text holds half of a Unicode surrogate pair")
        return text

    @property
    def labelled(self) -> bool:
        label = self.fields.get("label")
        return label is not None and bool(str(label).strip())

    @property
    def label(self) -> str:
        """In lower case. Any spelling of 1 is "toxic", and any spelling of 0 is "clean"."""
        if not self.labelled:
            raise self.error('there is no "label"')
        return label_name(str(self.fields["label"]))

    @property
    def toxic(self) -> bool:
        if self.label not in ("toxic", "clean"):
            raise self.error(f"the label is {self.label!r}; use 1 for toxic and 0 for clean")
        return self.label == "toxic"

    def error(self, problem: str) -> SetupError:
        return SetupError(f"{self.path}, line {self.line}: {problem}")


def label_name(spelling: str) -> str:
    folded = spelling.strip().lower()
    return LABELS.get(folded, folded)


def read_text(path: Path) -> str:
    """The file's text, with Unix line ends."""
    try:
        data = path.read_bytes()
        if path.suffix.lower() == ".gz":
            data = gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise SetupError(f"cannot read {path}: {error}") from error
    decoded = charset_normalizer.from_bytes(data, cp_isolation=ENCODINGS).best()
    if decoded is None:
        raise SetupError(f"{path} is not text; save it as UTF-8")
    return io.StringIO(str(decoded), newline=None).read()


def read_records(path: Path, *, may_be_empty: bool = False) -> list[Record]:
    """The file's non-empty rows. Its name gives the format; an unknown one is a text per line."""
    text, suffix = read_text(path), _format_suffix(path)
    if suffix in TABLE_SUFFIXES:
        records = list(_table_records(path, text))
    else:
        lines = [(n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
        if suffix in JSON_SUFFIXES:
            records = [_json_record(path, n, line) for n, line in lines]
        else:
            records = [Record(path, n, {"text": line}) for n, line in lines]
    if not records and not may_be_empty:
        raise SetupError(f"{path} holds no rows")
    return records


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """CSV that a spreadsheet opens as UTF-8, and in which it takes no text for a formula."""
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        for row in (header, *rows):
            writer.writerow("'" * cell.lstrip().startswith(FORMULA_SIGNS) + cell for cell in row)


def write_json_lines(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def looks_like_file(name: str) -> bool:
    """Also true of a mistyped file name, which should be an error and not a text to score."""
    # Not Path.exists, which raises on a long text.
    return _format_suffix(Path(name)) in DATA_SUFFIXES or os.path.exists(name)  # noqa: PTH110


def data_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if _format_suffix(path) in DATA_SUFFIXES)


def _format_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _json_record(path: Path, line: int, source: str) -> Record:
    try:
        row = json.loads(source)
    except json.JSONDecodeError:
        row = None
    if not isinstance(row, dict):
        raise Record(path, line, {}).error("expected one whole JSON object on each line")
    return Record(path, line, {name.strip().lower(): value for name, value in row.items()})


def _table_records(path: Path, text: str) -> Iterator[Record]:
    csv.field_size_limit(2**31 - 1)
    delimiter, header_row, names = _find_header(path, text)
    # A repeated heading gets a number, so that no column hides another.
    keys = [f"{name} ({i})" if name in names[:i] else name for i, name in enumerate(names)]
    rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in islice(rows, header_row + 1, None):
            record = Record(path, rows.line_num, dict(zip(keys, cells, strict=False)))
            if "".join(cells[len(names) :]).strip():
                raise record.error(f"more cells than headings; quote text that holds {delimiter!r}")
            if "".join(cells).strip() and _names(cells) != names:
                yield record
    except csv.Error as error:
        raise Record(path, rows.line_num, {}).error(f"unbalanced quotes ({error})") from error


def _find_header(path: Path, text: str) -> tuple[str, int, list[str]]:
    """The delimiter, index and names of the first row with a "text" cell; titles may precede it."""
    is_tsv = _format_suffix(path) == ".tsv"
    readers = [
        csv.reader(io.StringIO(text), delimiter=d, skipinitialspace=True) for d in DELIMITERS
    ]
    for index in range(MAX_TITLE_ROWS):
        for delimiter, rows in zip(DELIMITERS, readers, strict=True):
            names = _names(next(rows, []))
            if repeated := [name for name in ("text", "label") if names.count(name) > 1]:
                raise SetupError(f'{path} has more than one "{repeated[0]}" column')
            if "text" in names:
                return "\t" if names == ["text"] and is_tsv else delimiter, index, names
    raise SetupError(f'{path} has no header row with a "text" column')


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]
