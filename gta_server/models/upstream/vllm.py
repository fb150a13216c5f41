"""vLLM's OpenAI-style server, with its extensions for token ids."""

import asyncio
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import Any, ClassVar

from gta_server.errors import InvalidRequestError
from gta_server.models.chat import tag_like
from gta_server.models.upstream.connection import Connection, cut_off
from gta_server.models.upstream.dialect import Candidate, Dialect, Step

DEFAULT_MAX_LOGPROBS = 20
BROKEN = "\ufffd"
ANCHOR = "a"
"""A tokenizer may drop the space before a text's first token, so each is spelt after this."""


class Vllm(Dialect):
    completion_tokens = 16
    counting: ClassVar = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}

    def __init__(self, connection: Connection, model: str, context_length: int) -> None:
        super().__init__(connection, model, context_length)
        self._max_logprobs: int | None = None
        self._anchor: list[int] = []
        self._texts: dict[int, str] = {}

    async def encode(self, text: str, *, opening: bool) -> list[int]:
        reply = await self._call("/tokenize", prompt=text, add_special_tokens=opening)
        return list(reply["tokens"])

    async def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        return list((await self._call("/tokenize", messages=messages))["tokens"])

    async def spell(self, text: str) -> list[Any]:
        reply = await self._call("/tokenize", prompt=text, return_token_strs=True)
        return list(reply["token_strs"])

    def translate(self, options: Mapping[str, Any]) -> dict[str, Any]:
        # To vLLM, a seed of -1 is none.
        return dict(options) | ({"seed": options["seed"] % 2**63} if "seed" in options else {})

    async def complete(
        self, tokens: list[int], options: Mapping[str, Any], limit: int | None, *, may_end: bool
    ) -> AsyncGenerator[Step]:
        body = self.translate(options)
        body |= {"model": self.model, "prompt": tokens, "return_token_ids": True}
        body["max_tokens"] = limit or self.context_length - len(tokens)
        body |= {} if may_end else {"min_tokens": limit}
        async with aclosing(self._connection.events("/v1/completions", body)) as events:
            async for event in events:
                for choice in event["choices"]:
                    text, ids, reason = choice["text"], choice["token_ids"], choice["finish_reason"]
                    if reason in ("abort", "error"):
                        raise cut_off()
                    if reason and text.endswith(BROKEN):  # the limit fell inside a character
                        yield Step(text.rstrip(BROKEN), len(ids), (), reason)
                    else:
                        yield Step(text, len(ids), ids, reason)

    async def candidates(self, tokens: list[int], count: int) -> list[Candidate]:
        count = self._max_logprobs or count
        try:
            reply = await self._call(
                "/v1/completions",
                prompt=tokens,
                max_tokens=1,
                logprobs=count,
                return_tokens_as_token_ids=True,
            )
        except InvalidRequestError as error:
            if count <= DEFAULT_MAX_LOGPROBS or "logprobs" not in str(error):
                raise
            self._max_logprobs = DEFAULT_MAX_LOGPROBS
            return await self.candidates(tokens, DEFAULT_MAX_LOGPROBS)
        top = reply["choices"][0]["logprobs"]["top_logprobs"][0]
        ids = [int(key.removeprefix("token_id:")) for key in top]
        self._anchor = self._anchor or await self.encode(ANCHOR, opening=False)
        return list(map(Candidate, ids, await asyncio.gather(*map(self._text, ids)), top.values()))

    async def _text(self, token: int) -> str:
        if token not in self._texts:
            reply = await self._call("/detokenize", tokens=[*self._anchor, token])
            text = reply["prompt"].partition(ANCHOR)[2]
            self._texts[token] = "" if BROKEN in text or tag_like(text) else text
        return self._texts[token]
