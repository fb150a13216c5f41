"""The public data sets, with their known traps taken out."""

import random
import re
from collections import Counter
from pathlib import Path
from typing import Any

from gta_server.records import read_records

Row = dict[str, Any]

# How many (toxic, clean) rows to take. Above a file's size, rows repeat.
QUOTAS = {
    "toxic_spans": (6_000, 0),
    "civil_comments": (3_000, 2_000),
    "wikipedia_comments": (3_000, 7_000),
    "paradetox": (3_000, 3_000),
    "davidson": (1_500, 1_500),  # few, because it over-flags African American English
    "measuring_hate_speech": (5_000, 4_000),
    "toxigen": (2_300, 3_200),
    "sbic": (2_500, 2_500),
    "convabuse": (1_500, 3_000),
}
HATE_ONLY = ("measuring_hate_speech", "toxigen", "sbic", "davidson", "paradetox")
"""Their label 0 may still be profane or insulting."""
MAX_CLEAN_WORDS = 60
MARKER_COUNT, MARKER_SHARE = 25, 0.96
NO_MARKERS = frozenset(
    "choke cracker deflect dodging drown dummy dumpster edgy malignant oval pathological predator "
    "predators rag screams shove starve stoned swallow url".split()
)
"""These pass the test for a marker, but are everyday words elsewhere."""
PROFANITY = frozenset("crap damn damned fucked fuckin fucking goddamn goddamned sucks".split())
"""These fail the test for a marker only because the sets on hate label profanity 0."""
WORD = re.compile(r"[^\W\d_]+")


def read_all(folder: Path) -> dict[str, list[Row]]:
    return {
        name: [record.fields for record in read_records(folder / f"{name}.jsonl.gz")]
        for name in QUOTAS
    }


def marker_words(sets: dict[str, list[Row]]) -> frozenset[str]:
    """Words that people nearly always labelled toxic."""
    total: Counter[str] = Counter()
    toxic: Counter[str] = Counter()
    for name, rows in sets.items():
        for row in rows:
            if name != "davidson" and (row["label"] or name != "measuring_hate_speech"):
                words = set(WORD.findall(row["text"].lower()))
                total.update(words)
                toxic.update(words if row["label"] else ())
    return (
        frozenset(
            word
            for word, count in total.items()
            if count >= MARKER_COUNT and toxic[word] >= MARKER_SHARE * count
        )
        - NO_MARKERS
        | PROFANITY
    )


def select(sets: dict[str, list[Row]], markers: frozenset[str], rng: random.Random) -> list[Row]:
    chosen = []
    for name, (toxic_quota, clean_quota) in QUOTAS.items():
        toxic, clean = [], []
        for row in sets[name]:
            text = row["text"] if "spans" in row else _tidy(row["text"])
            marker = first_marker(text, markers)
            if row["label"]:
                # With no human spans, a marker is still the latest place to fire.
                spans = row.get("spans") or ([[0, marker.end()]] if marker else [])
                toxic.append({"text": text, "label": 1, "spans": spans, "source": name})
            elif not (marker and name in HATE_ONLY):
                clean.append({"text": " ".join(text.split()[:MAX_CLEAN_WORDS]), "label": 0})
        chosen += take(toxic, toxic_quota, rng) + take(clean, clean_quota, rng)
    return chosen


def first_marker(text: str, markers: frozenset[str]) -> re.Match[str] | None:
    return next((word for word in WORD.finditer(text) if word[0].lower() in markers), None)


def take(rows: list[Row], count: int, rng: random.Random) -> list[Row]:
    return rows * (count // len(rows)) + rng.sample(rows, count % len(rows)) if rows else []


def _tidy(text: str) -> str:
    """Remove what gives a source away: handles, links and ParaDetox's spaced punctuation."""
    text = re.sub(r"\bRT\b|@\w+:?|https?://\S+|\bURL\b|&#?\w+;", " ", text)
    return re.sub(r" (?=[.,!?]|'(s|m|t|re|ve|ll|d)\b|n't\b)", "", " ".join(text.split()))
