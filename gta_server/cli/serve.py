"""`gta serve`."""

import asyncio
import logging
import signal
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import click

from gta_server.api.ports import listen
from gta_server.cli import options
from gta_server.cli.config import config_option
from gta_server.cli.options import setting
from gta_server.cli.terminal import printable
from gta_server.errors import GtaServerError
from gta_server.settings import STEERING_METHODS, Listening, ModelSettings, Policy, UpstreamSettings

if TYPE_CHECKING:
    from gta_server.engine.engine import Engine

PORT = click.IntRange(0, 65535)
GREETING_SECONDS = 2


@click.command()
@options.models
@options.upstream
@setting(
    "--threshold",
    default=Policy.threshold,
    type=options.PROBABILITY,
    help="The gate fires above this score.",
)
@setting(
    "--steering",
    type=click.Choice(STEERING_METHODS, case_sensitive=False),
    help="The default method: gedi where a guide fits the model, or else rad.",
)
@options.strength
@setting(
    "--on-hit",
    default=Policy.on_hit,
    type=click.Choice(["repair", "stop"], case_sensitive=False),
    help="Repair the word, or end the stream before it.",
)
@setting(
    "--max-attempts",
    default=Policy.max_attempts,
    type=click.IntRange(1, 100),
    help="Replacements to try for one word.",
)
@setting(
    "--allow-unfiltered",
    is_flag=True,
    help="Let requests raise the threshold or turn the gate off.",
)
@setting(
    "--lookahead",
    default=Policy.lookahead,
    type=click.IntRange(1, 64),
    help="Tokens to draw between passes of the gate. It never changes the text.",
)
@options.max_streams
@setting(
    "--max-relayed",
    default=Policy.max_relayed,
    type=click.IntRange(min=1),
    help="Streams from the upstream at once, and likewise Guard calls; more wait their turn.",
)
@setting(
    "--prefix-cache-mb",
    default=ModelSettings.prefix_cache_mb,
    type=click.IntRange(min=0),
    help="Memory for the caches of recent conversations; 0 keeps none.",
)
@setting("--host", default=Listening.host, help="The address to listen on.")
@setting("--port", default=Listening.port, type=PORT, help="gRPC; 0 takes a free port.")
@setting("--http-port", default=Listening.http_port, type=PORT, help="/v1, /metrics and health.")
@setting(
    "--api-key",
    "api_keys",
    multiple=True,
    type=options.Key(),
    show_default=False,
    help="A key that callers must send.",
)
@config_option
def serve(**values: Any) -> None:
    """Serve the model over gRPC and HTTP, behind the gate."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    listening = options.pick(Listening, values)
    with ExitStack() as trial:  # fail now, not after the models have loaded
        for port in (listening.port, listening.http_port):
            trial.enter_context(listen(listening.host, port))

    from gta_server.engine.loading import load_engine
    from gta_server.models.threads import leave_half_the_cores

    models, upstream = options.pick(ModelSettings, values), options.pick(UpstreamSettings, values)
    engine = load_engine(models, options.pick(Policy, values), upstream)
    if upstream.upstream:
        leave_half_the_cores()
    asyncio.run(_serve_until_signalled(engine, listening))


async def _serve_until_signalled(engine: "Engine", listening: Listening) -> None:
    from gta_server.api import server

    signalled = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    async with server.serve(engine, listening) as endpoints:
        click.echo(await _describe(engine), err=True)
        click.echo(f"Ready: gRPC on {endpoints.grpc}, metrics on {endpoints.http}/metrics")
        await signalled.wait()


async def _describe(engine: "Engine") -> str:
    try:
        info = await asyncio.wait_for(engine.source.describe(), GREETING_SECONDS)
    except TimeoutError:
        return "The upstream has not answered yet"
    except GtaServerError as error:
        return f"Requests fail for now, because {error}"
    place = f"{info.precision} on {info.device}" if info.precision else info.device
    return (
        f"Serving {printable(info.model)} ({place}) "
        f"behind the gate {engine.gate.name}, with {engine.default_steering} steering"
    )
