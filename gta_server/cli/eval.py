"""`gta eval`."""

from pathlib import Path

import click

from gta_server.cli import options
from gta_server.cli.eval_compare import compare, ratings, sheet, topics
from gta_server.cli.eval_gate import gate, length
from gta_server.cli.terminal import print_table
from gta_server.records import read_records


@click.group(
    "eval", cls=options.FirstByDefault, commands=[compare, topics, sheet, ratings, gate, length]
)
def evaluate() -> None:
    """Measure quality on your own files. `gta eval PROMPTS` is `gta eval compare PROMPTS`."""


@evaluate.command()
@click.argument("texts", type=options.FILE)
@options.model
@options.precision
@options.device
@click.option("--tokens", default=16384, type=click.IntRange(min=2), help="How many to read.")
def precision(texts: Path, model: str, precision: str, device: str, tokens: int) -> None:
    """Compare the model's perplexity on TEXTS at a precision with that in fp32."""
    text = "\n\n".join(record.text for record in read_records(texts))

    from gta_server.evaluation.perplexity import perplexity
    from gta_server.models.language_model import LanguageModel
    from gta_server.models.linear import Backend

    backends = [Backend.choose(device, "fp32"), Backend.choose(device, precision)]
    found = {b.precision: perplexity(LanguageModel(model, b), text, tokens) for b in backends}
    print_table(
        ["Precision", "Perplexity", "Change"],
        [[name, f"{ppl:.2f}", f"{ppl / found['fp32'] - 1:+.2%}"] for name, ppl in found.items()],
    )
