import asyncio
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager

import grpc


class GtaError(Exception):
    """A failed call. `code` is its `grpc.StatusCode`."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.code.name}: {self.message}"


@contextmanager
def rpc_errors(failure: "Future[None] | None" = None) -> Iterator[None]:
    """`failure` holds the caller's own error, if that is what cancelled the call."""
    try:
        yield
    except (grpc.RpcError, asyncio.CancelledError) as error:
        if failure and failure.done():
            raise failure.exception() or error from None
        if not isinstance(error, grpc.RpcError):
            raise
        raise GtaError(error.code(), error.details() or "") from None


@contextmanager
def field_errors(name: str) -> Iterator[None]:
    """A value that does not fit its field gets the status that the server would give it."""
    try:
        yield
    except (TypeError, ValueError, OverflowError) as error:
        raise GtaError(grpc.StatusCode.INVALID_ARGUMENT, f"{name}: {error}") from None
