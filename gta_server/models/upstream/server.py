"""Finds out which server the upstream is, and what it serves."""

import asyncio
import time
from typing import Any
from urllib.parse import urlencode

from gta_server.errors import UpstreamError
from gta_server.models.upstream.connection import Connection, reply_errors
from gta_server.models.upstream.dialect import Dialect
from gta_server.models.upstream.llama_cpp import LlamaCpp
from gta_server.models.upstream.reasoning import Reasoning, probe
from gta_server.models.upstream.vllm import Vllm
from gta_server.settings import UpstreamSettings

FRESH_SECONDS = 5
"""The upstream may restart with another model, so it is asked again after this long."""


class Upstream:
    """It is first asked when it is needed, so the two servers can start in either order."""

    def __init__(self, settings: UpstreamSettings) -> None:
        self._connection = Connection(settings)
        self._name = settings.upstream_model
        self._known: Dialect | None = None
        self._reasoning: dict[Dialect, Reasoning] = {}
        self._probing = asyncio.Lock()
        self._asked = -float("inf")
        self._asking: asyncio.Task[Dialect] | None = None

    async def aclose(self) -> None:
        if self._asking:
            self._asking.cancel()
            await asyncio.gather(self._asking, return_exceptions=True)
        await self._connection.aclose()

    async def dialect(self) -> Dialect:
        if self._known and time.monotonic() < self._asked + FRESH_SECONDS:
            return self._known
        if not self._asking or self._asking.done():
            self._asking = asyncio.create_task(self._ask())
        return await asyncio.shield(self._asking)

    async def reasoning(self, dialect: Dialect) -> Reasoning:
        async with self._probing:
            if dialect not in self._reasoning:
                with reply_errors():
                    self._reasoning = {dialect: await probe(dialect)}
            return self._reasoning[dialect]

    async def _ask(self) -> Dialect:
        with reply_errors():
            listed = {m["id"]: m for m in (await self._connection.call("/v1/models"))["data"]}
            name = self._name or next(iter(listed), "")
            # A llama-server with one model answers to any name.
            model: Any = listed.get(name) or next(iter(listed.values()), {})
            found: Dialect
            if model.get("owned_by") == "llamacpp":
                props = await self._connection.call(f"/props?{urlencode({'model': name})}")
                length = props["default_generation_settings"]["n_ctx"]
                found = LlamaCpp(self._connection, name, length)
            elif "max_model_len" not in model:
                raise UpstreamError("the upstream is neither vLLM nor llama.cpp")
            elif name not in listed:
                raise UpstreamError(f"the upstream has no model {name!r}; check --upstream-model")
            else:  # an adapter has its parent's context
                length = listed.get(model.get("parent"), model)["max_model_len"]
                found = Vllm(self._connection, name, length)
        if not self._known or _identity(found) != _identity(self._known):
            self._known = found
        self._asked = time.monotonic()
        return self._known


def _identity(dialect: Dialect) -> tuple[type, str, int]:
    return type(dialect), dialect.model, dialect.context_length
