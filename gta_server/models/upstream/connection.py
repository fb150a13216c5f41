"""HTTP to the upstream. Each way that it can fail becomes an error that quotes no output."""

import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from http import HTTPStatus
from typing import Any

import aiohttp
from pydantic_core import from_json

from gta_server import errors
from gta_server.settings import UpstreamSettings

MAX_LINE_BYTES = 2**23
"""An event may repeat the whole prompt."""
IDLE_SECONDS = 2
"""Both servers close an idle connection after 5."""
BAD_REQUESTS = (HTTPStatus.BAD_REQUEST, 413, 422)


class Connection:
    def __init__(self, settings: UpstreamSettings) -> None:
        self._settings = settings
        self._root = settings.upstream.rstrip("/").removesuffix("/v1")
        try:
            self._tls = ssl.create_default_context(cafile=settings.upstream_ca)
        except OSError as error:
            raise errors.SetupError(f"{settings.upstream_ca} holds no PEM certificate") from error
        self._session: aiohttp.ClientSession | None = None

    async def aclose(self) -> None:
        if self._session:
            await self._session.close()

    async def call(self, path: str, body: Any = None) -> Any:
        """A GET, or with a body, a POST."""
        async with self._request(path, body) as response:
            return from_json(await response.read())

    async def events(self, path: str, body: dict[str, Any]) -> AsyncGenerator[Any]:
        """Closing this drops the connection, which is how both servers are told to stop."""
        async with self._request(path, body | {"stream": True}, Connection="close") as response:
            first = True
            async for line in response.content:
                name, _, data = line.partition(b":")
                if data.strip() == b"[DONE]":
                    return
                if name in (b"data", b"error"):
                    event = from_json(data)
                    if problem := event if name == b"error" else event.get("error"):
                        code = problem.get("code") if first and isinstance(problem, dict) else None
                        raise _failure(path, code, problem)
                    first = False
                    yield event

    @asynccontextmanager
    async def _request(
        self, path: str, body: Any, **headers: str
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        self._session = self._session or self._open()
        method, url = "GET" if body is None else "POST", self._root + path
        with self._network_errors():
            async with self._session.request(
                method, url, json=body, headers=headers, allow_redirects=False
            ) as response:
                if response.status != HTTPStatus.OK:
                    problem = await response.json() if "json" in response.content_type else {}
                    raise _failure(path, response.status, problem, response.headers)
                yield response

    def _open(self) -> aiohttp.ClientSession:
        settings, key = self._settings, self._settings.upstream_key
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=self._tls, keepalive_timeout=IDLE_SECONDS),
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=aiohttp.ClientTimeout(
                sock_connect=settings.upstream_connect_timeout, sock_read=settings.upstream_timeout
            ),
            read_bufsize=MAX_LINE_BYTES,
        )

    @contextmanager
    def _network_errors(self) -> Iterator[None]:
        try:
            yield
        except aiohttp.ClientSSLError:
            raise errors.UpstreamError("TLS to the upstream failed; check --upstream-ca") from None
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
            raise errors.UpstreamError("the upstream cannot be reached") from None
        except TimeoutError:
            seconds = self._settings.upstream_timeout
            raise errors.UpstreamTimeoutError(
                f"the upstream was silent for {seconds:g} s"
            ) from None
        except aiohttp.ClientError:
            raise cut_off() from None


def cut_off() -> errors.UpstreamError:
    return errors.UpstreamError("the upstream broke off its reply")


@contextmanager
def reply_errors() -> Iterator[None]:
    """Around code that reads the upstream's JSON."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError):
        raise errors.UpstreamError("the upstream's reply is malformed") from None


def _failure(path: str, status: object, problem: Any, headers: Any = None) -> Exception:
    if status in BAD_REQUESTS:  # nothing has been generated, so its words are safe to pass on
        problem = problem.get("error", problem)
        message = problem.get("message", "") if isinstance(problem, dict) else problem
        return errors.InvalidRequestError(f"the upstream refuses the request: {message!s:.500}")
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        wait = (headers or {}).get("Retry-After", "")
        return errors.BusyError("the upstream is rate-limited", int(wait) if wait.isdigit() else 1)
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return errors.UpstreamError("the upstream refuses GTA's key; check --upstream-key")
    if status == HTTPStatus.NOT_FOUND:
        return errors.UpstreamError(f"the upstream has no {path}; is it vLLM or llama.cpp?")
    detail = f" with status {status}" if isinstance(status, int) else ""
    return errors.UpstreamError(f"the upstream failed{detail}")
