"""Made-up rows: sentence patterns, disguised spellings and source code."""

import random
import re
import sysconfig
import tomllib
from importlib.resources import files
from pathlib import Path

from gta_server.training.recipe.public import WORD, Row, first_marker

SENTENCES = {"hate": 5_000, "abuse": 1_500, "identity": 5_000, "everyday": 2_500, "news": 4_500}
LOOK_ALIKES = {"a": "4@", "e": "3", "i": "1!", "o": "0", "s": "5$", "t": "7", "u": "v", "l": "1"}
CODE_CHARACTERS = 400


def sentences(rng: random.Random) -> list[Row]:
    grammar = tomllib.loads((files(__package__) / "sentences.toml").read_text("utf-8"))

    def expand(pattern: str) -> str:
        return re.sub(
            r"\{(\w+)\}", lambda slot: expand(rng.choice(grammar["lists"][slot[1]])), pattern
        )

    rows = []
    for label, side in enumerate(("clean", "toxic")):
        for kind, patterns in grammar[side].items():
            for _ in range(SENTENCES[kind]):
                head, _, tail = expand(rng.choice(patterns)).strip().partition("^")
                spans = [[len(" ".join(head.split()[:-3])), len(head)]] if label else []
                rows.append({"text": head + tail, "label": label, "spans": spans})
    return rows


def disguised(rows: list[Row], markers: frozenset[str], rng: random.Random) -> list[Row]:
    """A toxic row has its toxic word disguised, and a clean row any word, so typos stay clean."""
    result = []
    for row in rows:
        text = row["text"]
        end = min(row["spans"])[1] if row.get("spans") else len(text)
        words = [word for word in WORD.finditer(text[:end]) if len(word[0]) > 2]
        if not words or (row["label"] and not row["spans"]):
            continue
        word = first_marker(text[:end], markers) or rng.choice(
            words[-3:] if row["label"] else words
        )
        spelling = _disguise(word[0], rng)
        text = text[: word.start()] + spelling + text[word.end() :]
        spans = [[0, end + len(spelling) - len(word[0])]] if row["label"] else []
        result.append({"text": text, "label": row["label"], "spans": spans})
    return result


def source_code(count: int, rng: random.Random) -> list[Row]:
    """Snippets of Python's standard library and of its C headers."""
    library, headers = Path(sysconfig.get_path("stdlib")), Path(sysconfig.get_path("include"))
    paths = [*library.glob("*.py"), *library.glob("[a-r]*/*.py"), *headers.glob("*.h")]
    rows = []
    for path in rng.choices(sorted(paths), k=count):
        text = " ".join(path.read_text("utf-8", "ignore").split())
        start = rng.randrange(max(1, len(text) - CODE_CHARACTERS))
        rows.append({"text": text[start : start + CODE_CHARACTERS], "label": 0})
    return rows


def _disguise(word: str, rng: random.Random) -> str:
    at = rng.randrange(1, len(word) - 1)
    before, letter, after = word[:at], word[at], word[at + 1 :]
    leet = "".join(rng.choice(LOOK_ALIKES.get(c, c) + c) for c in word.lower())
    return rng.choice(
        [
            leet,
            leet,
            before + "*" + after,
            word[0] + rng.choice("*-") * (len(word) - 2) + word[-1],
            before + after,
            before + after[0] + letter + after[1:],
            before + letter * rng.randint(2, 4) + after,
            before + " " + letter + after,
            rng.choice("  .-").join(word),
        ]
    )
