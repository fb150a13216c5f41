"""llama-server, through its own routes, which alone give token ids."""

import codecs
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import Any, ClassVar

from gta_server.models.upstream.dialect import Candidate, Dialect, Step

RANDOM_SEED = 2**32 - 1
LAST_EVENT_FIELDS = ["content", "tokens", "stop", "stop_type", "tokens_predicted"]


class LlamaCpp(Dialect):
    counting: ClassVar = {"stream_options": {"include_usage": True}, "timings_per_token": True}

    def counts(self, event: Mapping[str, Any]) -> tuple[int, int] | None:
        if timings := event.get("timings"):
            return timings["cache_n"] + timings["prompt_n"], timings["predicted_n"]
        return super().counts(event)

    async def encode(self, text: str, *, opening: bool) -> list[int]:
        reply = await self._call("/tokenize", content=text, add_special=opening)
        return list(reply["tokens"])

    async def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        reply = await self._call("/apply-template", messages=messages)
        return await self.encode(reply["prompt"], opening=True)

    async def spell(self, text: str) -> list[Any]:
        reply = await self._call("/tokenize", content=text, with_pieces=True)
        return [token["piece"] for token in reply["tokens"]]

    def translate(self, options: Mapping[str, Any]) -> dict[str, Any]:
        own = dict(options)
        if "repetition_penalty" in own:
            own["repeat_penalty"] = own.pop("repetition_penalty")
        if "seed" in own:
            own["seed"] %= RANDOM_SEED
        return own

    async def complete(
        self, tokens: list[int], options: Mapping[str, Any], limit: int | None, *, may_end: bool
    ) -> AsyncGenerator[Step]:
        body = self.translate(options)
        body |= {"model": self.model, "prompt": tokens, "response_fields": LAST_EVENT_FIELDS}
        body |= {"n_predict": limit} if limit else {}
        body |= {} if may_end else {"ignore_eos": True}
        async with aclosing(self._connection.events("/completion", body)) as events:
            before = 0
            async for event in events:
                # A token that ends inside a character gets no event, so only this counts it.
                count, before = event["tokens_predicted"] - before, event["tokens_predicted"]
                reason = "length" if event.get("stop_type") == "limit" else "stop"
                yield Step(
                    event["content"], count, event["tokens"], (event["stop"] and reason) or None
                )

    async def candidates(self, tokens: list[int], count: int) -> list[Candidate]:
        # It reports nothing if it draws part of a character. The bias only decides the draw.
        reply = await self._call(
            "/completion",
            prompt=tokens,
            n_predict=1,
            n_probs=count,
            logit_bias=[["a", 1000]],
            response_fields=["completion_probabilities"],
        )
        return [
            Candidate(entry["id"], _whole(bytes(entry["bytes"])), entry["logprob"])
            for entry in reply["completion_probabilities"][0]["top_logprobs"]
        ]


def _whole(data: bytes) -> str:
    text, _ = codecs.utf_8_decode(data, "ignore", True)
    return text if text.encode() == data else ""
