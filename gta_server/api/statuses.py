"""What each of the engine's errors becomes on the wire."""

from http import HTTPStatus
from typing import NamedTuple

from grpc import StatusCode

from gta_server import errors


class Status(NamedTuple):
    grpc: StatusCode
    http: HTTPStatus


_STATUSES: dict[type[Exception], Status] = {
    errors.InvalidRequestError: Status(StatusCode.INVALID_ARGUMENT, HTTPStatus.BAD_REQUEST),
    errors.UnauthenticatedError: Status(StatusCode.UNAUTHENTICATED, HTTPStatus.UNAUTHORIZED),
    errors.NotPermittedError: Status(StatusCode.PERMISSION_DENIED, HTTPStatus.FORBIDDEN),
    errors.IdleError: Status(StatusCode.DEADLINE_EXCEEDED, HTTPStatus.REQUEST_TIMEOUT),
    errors.BusyError: Status(StatusCode.RESOURCE_EXHAUSTED, HTTPStatus.TOO_MANY_REQUESTS),
    errors.StoppedError: Status(StatusCode.UNAVAILABLE, HTTPStatus.SERVICE_UNAVAILABLE),
    errors.UpstreamError: Status(StatusCode.UNAVAILABLE, HTTPStatus.BAD_GATEWAY),
    errors.UpstreamTimeoutError: Status(StatusCode.DEADLINE_EXCEEDED, HTTPStatus.GATEWAY_TIMEOUT),
}
_INTERNAL = Status(StatusCode.INTERNAL, HTTPStatus.INTERNAL_SERVER_ERROR)


def status_of(error: errors.GtaServerError) -> Status:
    return _STATUSES.get(type(error), _INTERNAL)
