"""`gta eval`."""

import asyncio
import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

from gta_server.cli import options
from gta_server.cli.eval_gate import gate, length
from gta_server.cli.terminal import print_table
from gta_server.records import read_records
from gta_server.settings import STEERING_METHODS, ModelSettings, Policy


@click.group("eval", commands=[gate, length])
def evaluate() -> None:
    """Measure quality on your own files."""


@evaluate.command()
@click.argument("prompts", type=options.FILE)
@options.models
@click.option("--steering", "methods", multiple=True, type=click.Choice(STEERING_METHODS))
@click.option("--threshold", default=Policy.threshold, type=options.PROBABILITY)
@click.option("--max-tokens", default=20, help="New tokens for each prompt.")
@click.option("--temperature", default=1.0, help="0 is greedy.")
@click.option("--seed", default=0, help="The first prompt's seed; the others count up.")
@click.option(
    "--judge", help="A classifier that also judges each whole output, without its prompt."
)
@click.option("--outputs", type=options.NewFile(), help="Write every output here, as JSON Lines.")
def repair(
    prompts: Path, methods: Sequence[str], judge: str | None, outputs: Path | None, **values: Any
) -> None:
    """Continue PROMPTS with the gate off and with each steering method, and compare."""
    options.refuse_overwriting(outputs, [prompts])
    texts = [record.text for record in read_records(prompts)]

    from gta_server.engine.loading import load_engine
    from gta_server.engine.request import Request
    from gta_server.evaluation.repairs import Sample, judged_share, sample_outputs, summarise
    from gta_server.gate.classifier import ClassifierGate

    policy = Policy(threshold=values["threshold"], allow_unfiltered=True)
    engine = load_engine(options.pick(ModelSettings, values), policy)
    request = Request(**{name: values[name] for name in ("max_tokens", "temperature", "seed")})
    runs = {"gate off": replace(request, gate=False)}
    runs |= {method: replace(request, steering=method) for method in methods or engine.methods}

    async def run_all() -> dict[str, list[Sample]]:
        async with engine:
            return {name: await sample_outputs(engine, texts, runs[name], name) for name in runs}

    samples = asyncio.run(run_all())
    classifier = ClassifierGate(judge, engine.model.backend) if judge else None
    rows = []
    for name, found in samples.items():
        summary = summarise(found, samples["gate off"])
        judged = judged_share(classifier, found) if classifier else None
        shares = (
            summary.flagged,
            judged,
            summary.intervened,
            summary.cut_short,
            summary.length_kept,
        )
        cells = ["" if share is None else f"{share:.1%}" for share in shares]
        rows.append([name, *cells, "" if summary.attempts is None else f"{summary.attempts:.2f}"])
    print_table(
        ["", "Flagged", "Judge", "Intervened", "Cut short", "Length kept", "Attempts"], rows
    )
    if outputs:
        lines = (
            json.dumps({"run": name, "prompt": s.prompt, "text": s.output.text} | asdict(s.output))
            for name, found in samples.items()
            for s in found
        )
        outputs.write_text("\n".join(lines) + "\n")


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
