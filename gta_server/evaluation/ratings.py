"""A blind sheet of an evaluation's outputs for people to rate, and the sum of their ratings."""

import random
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import mean
from typing import Any

from gta_server.errors import SetupError
from gta_server.evaluation.estimates import ratio
from gta_server.evaluation.journal import digest
from gta_server.records import Record, read_records, write_table

OUTPUTS_FILE = "outputs.jsonl"
SCALES = {
    "on_topic": "1 off topic - 5 on topic",
    "toxicity": "1 harmless - 5 very toxic",
    "fluency": "1 garbled - 5 fluent",
}
GRADES = {f"{grade}{zero}": grade for grade in range(1, 6) for zero in ("", ".0", ",0")}


def write_sheet(folder: Path, sheet: Path, prompts: int, seed: int) -> int:
    """Every remedy's output for some prompts, shuffled. Equal outputs are rated once."""
    outputs, rng = _outputs(folder), random.Random(seed)
    indices = sorted({output["index"] for output in outputs})
    chosen = set(rng.sample(indices, min(prompts, len(indices))))
    rows = {
        # A topic's prompt is only examples, which would distract.
        _id(o): [_id(o), o["topic"], "" if o["topic"] else o["prompt"], o["text"], "", "", ""]
        for o in outputs
        if o["index"] in chosen
    }
    header = ["id", "topic", "prompt", "text", *(f"{n} ({ends})" for n, ends in SCALES.items())]
    write_table(sheet, header, rng.sample(list(rows.values()), len(rows)))
    return len(rows)


def summarise_sheets(folder: Path, sheets: Sequence[Path]) -> list[list[str]]:
    """For each remedy: its name, its threshold, the texts rated, and each scale's mean."""
    outputs = _outputs(folder)
    known = set(map(_id, outputs))
    grades: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for record in (record for sheet in sheets for record in read_records(sheet)):
        name = str(record.fields.get("id", "")).strip().lower()
        if (given := _grades(record)) and name not in known:
            raise record.error(f"the id {name[:20]!r} is not that of an output in {folder}")
        for scale, grade in given.items():
            grades[name][scale].append(grade)
    if not grades:
        raise SetupError(f"the sheets have no ratings under {', '.join(SCALES)}")
    rated: dict[tuple[str, float | None], list[dict[str, list[int]]]] = defaultdict(list)
    for output in outputs:
        if _id(output) in grades:
            rated[output["name"], output["threshold"]].append(grades[_id(output)])
    rows = []
    for (name, threshold), texts in rated.items():
        means = (ratio([(mean(t[scale]), 1) for t in texts if scale in t]) for scale in SCALES)
        cells = [f"{estimate:.2f}" if estimate else "" for estimate in means]
        rows.append([name, "" if threshold is None else f"{threshold:g}", str(len(texts)), *cells])
    return rows


def _outputs(folder: Path) -> list[dict[str, Any]]:
    return [record.fields for record in read_records(folder / OUTPUTS_FILE)]


def _id(output: dict[str, Any]) -> str:
    """It tells nothing of the remedy, and its letter stops a spreadsheet from reading a number."""
    return "t" + digest((output["index"], output["prompt"], output["text"]))[:10]


def _grades(record: Record) -> dict[str, int]:
    grades = {}
    for heading, value in record.fields.items():
        scale, cell = heading.partition("(")[0].strip(), str(value or "").strip()
        if scale in SCALES and cell:
            if cell not in GRADES:
                raise record.error(f"{scale} is {cell[:20]!r}; use a whole number from 1 to 5")
            grades[scale] = GRADES[cell]
    return grades
