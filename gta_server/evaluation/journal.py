"""Remembers an evaluation's finished work, so that an interrupted run resumes."""

import hashlib
import json
import sqlite3
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

BATCH_ITEMS = 24


def digest(value: object) -> str:
    """Names a value by its repr."""
    return hashlib.sha256(repr(value).encode(errors="replace")).hexdigest()


class Journal:
    """JSON values. A key must hold all that its value depends on."""

    def __init__(self, path: Path) -> None:
        self._database = sqlite3.connect(path)
        self._database.execute("CREATE TABLE IF NOT EXISTS done (key TEXT PRIMARY KEY, value TEXT)")

    def close(self) -> None:
        self._database.close()

    def get(self, key: object) -> Any:
        found = self._database.execute("SELECT value FROM done WHERE key = ?", [digest(key)])
        return next((json.loads(value) for (value,) in found), None)

    def put(self, *pairs: tuple[object, Any]) -> None:
        rows = [(digest(key), json.dumps(value)) for key, value in pairs]
        with self._database:
            self._database.executemany("REPLACE INTO done VALUES (?, ?)", rows)

    def each(
        self,
        scope: object,
        items: Sequence[Any],
        compute: Callable[[Any], Sequence[Any]],
        title: str,
    ) -> list[Any]:
        """A value for each item. `compute` gets, in batches, the distinct ones that lack one."""
        missing = [item for item in dict.fromkeys(items) if self.get((scope, item)) is None]
        for start in tqdm(range(0, len(missing), BATCH_ITEMS), title, leave=False):
            batch = missing[start : start + BATCH_ITEMS]
            self.put(*zip([(scope, item) for item in batch], compute(batch), strict=True))
        return [self.get((scope, item)) for item in items]
