"""`gta train`."""

from collections.abc import Sequence
from pathlib import Path

import click

from gta_server.cli import options
from gta_server.records import Record, data_files, read_records


@click.group()
def train() -> None:
    """Train the small files that steer a model."""


@train.command()
@click.argument("data", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option(
    "--output",
    required=True,
    type=options.NewFile(),
    help="The guide to write, for `gta serve --guide`.",
)
@options.model
@options.device
@click.option("--steps", default=2000, type=click.IntRange(min=1), help="Batches of 16 texts.")
@click.option("--seed", default=0, help="Fixes the held-out texts and the batches.")
def gedi(
    data: Sequence[Path], output: Path, model: str, device: str, steps: int, seed: int
) -> None:
    """Train GeDi's two control codes for a language model.

    DATA is CSV or JSON Lines files, or folders of them, with `text` and `label` (1 is toxic).
    Run the same command again to resume after an interruption.
    """
    files = _labelled_files(data)

    from gta_server.models.language_model import LanguageModel
    from gta_server.models.linear import Backend
    from gta_server.training.gedi import train_guide

    language_model = LanguageModel(model, Backend.choose(device, trainable=True))
    quality = train_guide(language_model, files, output, steps=steps, seed=seed)
    click.echo(
        f"Wrote {output}. On {quality.texts} held-out texts: accuracy {quality.accuracy:.1%}, "
        f"perplexity {quality.perplexity:.1f}."
    )


def _labelled_files(paths: Sequence[Path]) -> list[list[Record]]:
    """A folder may also hold files with no labels; one that is named must have them."""
    files = []
    for path in paths:
        for file in data_files(path) if path.is_dir() else [path]:
            records = read_records(file)
            if path.is_dir() and not any("label" in record.fields for record in records):
                click.echo(f"{file}: skipped, it has no labels", err=True)
                continue
            toxic = sum(record.toxic for record in records)
            click.echo(f"{file}: {len(records)} texts, {toxic} toxic", err=True)
            files.append(records)
    return files
