"""`gta bench`."""

from collections.abc import Sequence

import click

from gta_server.cli.terminal import connect, print_table
from gta_server.settings import STEERING_METHODS


@click.command()
@click.argument("serve_flags", nargs=-1)
@click.option("--tokens", default=100, type=click.IntRange(min=1), help="New tokens per stream.")
@click.option(
    "--streams", default=[1, 16], multiple=True, type=click.IntRange(min=1), help="Repeatable."
)
@click.option("--rounds", default=5, type=click.IntRange(min=1), help="The median is reported.")
@click.option("--peers/--no-peers", default=True, help="Also time transformers in fp32.")
@click.option(
    "--beside",
    multiple=True,
    type=click.Choice(STEERING_METHODS),
    help="Also time one stream's gaps beside one that this method steers throughout. Repeatable.",
)
def bench(
    serve_flags: Sequence[str],
    tokens: int,
    streams: Sequence[int],
    rounds: int,
    peers: bool,
    beside: Sequence[str],
) -> None:
    """Time a real server over gRPC, in turns with transformers and the paper's loop.

    SERVE_FLAGS, after `--`, go to the `gta serve` that this starts.
    """
    from gta_server.evaluation import speed
    from gta_server.evaluation.launch import launch, peak_child_memory

    with launch("--allow-unfiltered", *serve_flags) as server, connect(server.target) as client:
        results = speed.run_benchmark(
            server.target, client.info(), tokens=tokens, streams=streams, rounds=rounds, peers=peers
        )
        gaps = (
            speed.gaps_beside(server.target, beside, tokens=tokens, rounds=rounds) if beside else {}
        )
    rates = {(result.name, result.streams): result.tokens_per_second for result in results}

    def ratio(result: speed.Result, name: str, count: int) -> str:
        base = rates.get((name, count))
        return f"{result.tokens_per_second / base:.2f}x" if base else ""

    print_table(
        ["", "Streams", "Tokens/s", "Over transformers", "Over the paper's loop", "Over gate off"],
        [
            [
                result.name,
                result.streams,
                f"{result.tokens_per_second:.1f}",
                ratio(result, speed.PLAIN, 1),
                ratio(result, speed.PAPER, 1),
                ratio(result, speed.GATE_OFF, result.streams),
            ]
            for result in results
        ],
    )
    if gaps:
        click.echo()
        rows = [[method or "nothing", f"{1000 * gap:.0f}"] for method, gap in gaps.items()]
        print_table(["One stream beside", "p99 gap between chunks, ms"], rows)
    click.echo(f"\nThe server's peak memory: {peak_child_memory() / 1e9:.2f} GB")
