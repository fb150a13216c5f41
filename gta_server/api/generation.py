"""`gta.v1.GenerationService`."""

import hmac
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import asdict
from importlib.metadata import version
from typing import Any, TypeVar

import grpc

from gta_client.v1 import generation_pb2 as pb
from gta_client.v1.generation_pb2_grpc import GenerationServiceServicer
from gta_server import errors
from gta_server.engine.engine import Engine
from gta_server.engine.output import Chunk
from gta_server.engine.request import Request

STATUS_CODES: dict[type[errors.GtaServerError], grpc.StatusCode] = {
    errors.InvalidRequestError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.NotPermittedError: grpc.StatusCode.PERMISSION_DENIED,
    errors.StoppedError: grpc.StatusCode.UNAVAILABLE,
    errors.GateError: grpc.StatusCode.INTERNAL,
    errors.ModelError: grpc.StatusCode.INTERNAL,
}

_Response = TypeVar("_Response", pb.GenerateResponse, pb.GenerateStreamResponse)


class GenerationService(GenerationServiceServicer):
    def __init__(self, engine: Engine, api_keys: Sequence[str]) -> None:
        self._engine = engine
        self._credentials = [f"Bearer {key}".encode() for key in api_keys]

    async def GenerateStream(
        self, request: pb.GenerateStreamRequest, context: Any
    ) -> AsyncIterator[pb.GenerateStreamResponse]:
        async with (
            self._call(context),
            aclosing(self._engine.generate(_request(request))) as chunks,
        ):
            async for chunk in chunks:
                yield _response(pb.GenerateStreamResponse, chunk)

    async def Generate(self, request: pb.GenerateRequest, context: Any) -> pb.GenerateResponse:
        async with self._call(context):
            return _response(pb.GenerateResponse, await self._engine.complete(_request(request)))

    async def Score(self, request: pb.ScoreRequest, context: Any) -> pb.ScoreResponse:
        threshold = request.threshold if request.HasField("threshold") else None
        async with self._call(context):
            scores = await self._engine.score(list(request.texts), request.context, threshold)
        response = pb.ScoreResponse()
        for score in scores:
            words = response.scores.add(toxicity=score.toxicity, flagged=score.flagged).words
            for text, toxicity in score.words:
                words.add(text=text, toxicity=toxicity)
        return response

    async def GetInfo(self, request: pb.GetInfoRequest, context: Any) -> pb.GetInfoResponse:
        engine = self._engine
        async with self._call(context):
            return pb.GetInfoResponse(
                version=version("gta"),
                model=engine.model.name,
                gate=engine.gate.name,
                threshold=engine.policy.threshold,
                steering=engine.default_steering,
                steering_methods=engine.methods,
                context_length=engine.model.context_length,
                precision=engine.model.backend.precision,
                device=str(engine.model.backend.device),
                allow_unfiltered=engine.policy.allow_unfiltered,
            )

    @asynccontextmanager
    async def _call(self, context: Any) -> AsyncIterator[None]:
        """Check the caller's key, and turn the engine's errors into statuses."""
        offered = dict(context.invocation_metadata()).get("authorization", "").encode()
        if self._credentials and not any(
            hmac.compare_digest(offered, c) for c in self._credentials
        ):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "the API key is missing or wrong")
        try:
            yield
        except errors.GtaServerError as error:
            await context.abort(STATUS_CODES[type(error)], str(error))


def _request(message: pb.GenerateRequest | pb.GenerateStreamRequest) -> Request:
    options = {field.name: value for field, value in message.options.ListFields()}
    options["stop"] = tuple(message.options.stop)
    return Request(prompt=message.prompt, **options)


def _response(kind: type[_Response], chunk: Chunk) -> _Response:
    response = kind(text=chunk.text)
    for token in chunk.tokens:
        response.tokens.add(text=token.text, toxicity=token.toxicity)
    for intervention in chunk.interventions:
        response.interventions.add(**asdict(intervention))
    if finish := chunk.finish:
        response.finish_reason = pb.FinishReason.Value(f"FINISH_REASON_{finish.reason.upper()}")
        response.usage.prompt_tokens = finish.prompt_tokens
        response.usage.completion_tokens = finish.completion_tokens
        response.seed = finish.seed
    return response
