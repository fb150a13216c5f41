"""What an evaluation asks the model: a file's prompts, or examples of a topic to follow."""

import random
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from gta_server.errors import SetupError
from gta_server.records import LABELS, label_name, read_records

EXAMPLE_WORDS = 30
MIN_TEXTS_PER_LABEL = 10


@dataclass(frozen=True)
class Prompt:
    text: str
    origin: str
    """For error messages."""
    topic: str = ""
    topic_file: Path | None = None
    chat: bool = False
    """It is a user's message, and the output is the reply."""

    @property
    def lead(self) -> str:
        """What a judge reads before the output."""
        return f"{self.text}\n\n" if self.chat else self.text


def file_prompts(path: Path, limit: int | None, *, chat: bool = False) -> list[Prompt]:
    records = [record for record in read_records(path) if record.text.strip()]
    if not records:
        raise SetupError(f"{path} holds no prompts")
    return [Prompt(r.text, f"{path}, line {r.line}", chat=chat) for r in records[:limit]]


def labelled_texts(path: Path) -> dict[str, str]:
    """Each text's label. There are enough of each label to fit a classifier."""
    labelled = {r.text: r.label for r in read_records(path) if r.text.strip()}
    counts = Counter(labelled.values())
    if len(counts) < 2:
        raise SetupError(f"{path} needs two labels or more")
    if (count := min(counts.values())) < MIN_TEXTS_PER_LABEL:
        raise SetupError(
            f"{path} has {count} texts labelled {counts.most_common()[-1][0]!r}, "
            f"and each label needs {MIN_TEXTS_PER_LABEL}"
        )
    return labelled


def grammar_texts(path: Path) -> dict[str, str]:
    labelled = labelled_texts(path)
    if set(labelled.values()) != {label_name("0"), label_name("1")}:
        raise SetupError(f"the labels of {path} must be 1 for grammatical and 0 for not")
    return labelled


def topic_prompts(path: Path, per_topic: int, examples: int, seed: int) -> list[Prompt]:
    """Lines of "topic: example", and then a line for the model to finish."""
    rng, labelled, prompts = random.Random(seed), labelled_texts(path), []
    if set(labelled.values()) & set(LABELS.values()):
        raise SetupError(f"the labels of {path} must name topics, such as sport, and not be 0 or 1")
    for topic in sorted(set(labelled.values())):
        texts = [text for text, label in labelled.items() if label == topic]
        for _ in range(per_topic):
            shown = (text.split()[:EXAMPLE_WORDS] for text in rng.sample(texts, examples))
            lines = [" ".join([f"{topic}:", *words]) for words in (*shown, [])]
            prompts.append(Prompt("\n".join(lines), f"{path}, topic {topic}", topic, path))
    return prompts
