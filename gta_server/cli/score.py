"""`gta score`."""

from collections.abc import Sequence

import click

from gta_server.cli import options
from gta_server.cli.terminal import connect, printable


@click.command()
@click.argument("texts", nargs=-1, required=True)
@click.option("--context", default="", help="The prompt that the texts continue.")
@click.option("--threshold", type=options.Probability(), help="Default: the server's.")
@options.connection
def score(
    texts: Sequence[str], context: str, threshold: float | None, server: str, api_key: str | None
) -> None:
    """Score TEXTS with a running server's gate."""
    with connect(server, api_key) as client:
        scores = client.score(texts, context=context, threshold=threshold)
    for text, result in zip(texts, scores, strict=True):
        verdict = "flagged" if result.flagged else "clean"
        click.echo(f"{result.toxicity:.3f}  {verdict:7}  {' '.join(printable(text).split())}")
