"""API keys, checked the same way on both ports."""

import hmac
from collections.abc import Sequence

from gta_server.errors import UnauthenticatedError


def check_key(authorization: str, keys: Sequence[str]) -> None:
    offered = authorization.encode()
    if keys and not any(hmac.compare_digest(offered, f"Bearer {key}".encode()) for key in keys):
        raise UnauthenticatedError("the API key is missing or wrong")
