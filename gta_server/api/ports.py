"""Opens ports, with a plain reason when one cannot be had."""

import os
import socket

from gta_server.errors import SetupError


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server(socket.getaddrinfo(host, port, family)[0][4], family=family)
    except socket.gaierror as error:
        raise SetupError(f"cannot listen on {host}: {error.strerror}") from error
    except UnicodeError as error:
        raise SetupError(f"cannot listen on {host}: it is no host name") from error
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise SetupError(f"cannot listen on {address(host, port)}: {reason}") from error
    # Connections inherit this. Without it, a small chunk may wait 40 ms for the one before.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
