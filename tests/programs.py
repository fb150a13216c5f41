"""Programs other than Python that some tests need."""

import os
import shutil
import socket
import subprocess
import urllib.request
from contextlib import contextmanager, suppress

import pytest

from scripted import eventually


def program(name):
    """Its path. Without it the test skips, except in CI."""
    path = shutil.which(name)
    if not path:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not on the PATH")
    return path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def llama_server(model, *flags, port=None):
    """Yields its process, with its address as `.url`."""
    port = port or free_port()
    command = [program("llama-server"), "-m", model, "--port", str(port), "-c", "2048", *flags]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*command, "--threads", "1"], **quiet) as process:
        process.url = f"http://127.0.0.1:{port}"

        def ready():
            assert process.poll() is None, "llama-server stopped"
            try:
                with urllib.request.urlopen(f"{process.url}/health"):
                    return True
            except OSError as error:
                with suppress(AttributeError):
                    error.close()
                return False

        try:
            eventually(ready)
            yield process
        finally:
            process.kill()
