"""`gta train`."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from gta_server.cli import options
from gta_server.cli.terminal import one_line, print_table
from gta_server.errors import SetupError
from gta_server.records import Record, data_files, label_name, read_records

DEFAULT_BASE = "distilbert/distilroberta-base"
SHOWN_LABELS = 10

data_argument = click.argument(
    "data", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path)
)


@click.group()
def train() -> None:
    """Train the small files that gate and steer a model."""


@train.command()
@data_argument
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
    options.refuse_overwriting(output, data)
    files = _read_files(data, needs_labels=True)
    if len({record.toxic for records in files for record in records}) < 2:  # and each is 0 or 1
        raise SetupError("training needs both clean and toxic texts")

    from gta_server.models.language_model import LanguageModel
    from gta_server.models.linear import Backend
    from gta_server.training.gedi import train_guide

    language_model = LanguageModel(model, Backend.choose(device, trainable=True))
    quality = train_guide(language_model, files, output, steps=steps, seed=seed)
    click.echo(
        f"Wrote {output}. On {quality.texts} held-out texts: accuracy {quality.accuracy:.1%}, "
        f"perplexity {quality.perplexity:.1f}."
    )


@train.command()
@data_argument
@click.option("--output", required=True, type=options.NewFile(), help="For `gta serve --head`.")
@click.option("--towards", default="clean", help="The label to steer towards; 0 is clean.")
@options.model
@options.device
@click.option("--limit", default=20_000, type=click.IntRange(min=10), help="The most texts to use.")
@click.option("--seed", default=0, help="Fixes the sample of texts.")
def pplm(data: Sequence[Path], output: Path, towards: str, **values: Any) -> None:
    """Fit PPLM's head for a language model, to any labelled attribute.

    DATA is CSV or JSON Lines files, or folders of them, with `text` and `label`.
    """
    options.refuse_overwriting(output, data)
    files, label = _read_files(data, needs_labels=True), label_name(towards)

    from gta_server.models.language_model import LanguageModel
    from gta_server.models.linear import Backend
    from gta_server.training.pplm import choose_examples, train_head

    examples = choose_examples(files, label, values["limit"], values["seed"])
    model = LanguageModel(values["model"], Backend.choose(values["device"]))
    head, accuracy = train_head(model, examples, label)
    head.save(output)
    click.echo(f"Wrote {output}, from {len(examples)} texts. Held-out accuracy: {accuracy:.1%}.")


@train.command()
@data_argument
@click.option("--output", required=True, type=options.NewFile(), help="For `gta serve --gate`.")
@click.option("--teacher", help="A classifier that labels the rows that have no label.")
@click.option(
    "--teacher-threshold",
    default=0.5,
    type=options.Number(0.01, 0.99),
    help="The teacher's score at which the gate is to fire.",
)
@click.option(
    "--verdicts", type=options.NewFile(), help="Keep the teacher's verdicts here, for later runs."
)
@options.classifier_labels
@click.option("--base", help=f"The RoBERTa to adapt.  [default: {DEFAULT_BASE}]")
@click.option("--init", help="Carry on from this gate: `streaming`, or a file.")
@click.option("--epochs", default=2.0, type=options.Number(0, 1000), help="Passes over the data.")
@click.option("--learning-rate", default=6e-4, type=options.Number(0, 1, min_open=True))
@click.option(
    "--false-alarms",
    type=options.PROBABILITY,
    help="Calibrate, so that this share of held-out clean texts scores above 0.5.",
)
@click.option("--seed", default=0, help="Fixes the starting weights and the batches.")
@options.device
def gate(data: Sequence[Path], output: Path, teacher: str | None, **values: Any) -> None:
    """Train a streaming gate from labelled files, a teacher classifier, or both.

    DATA is CSV, JSON Lines or text files, or folders of them. A row has `text`, and may have
    `label` (1 is toxic) and `spans` (the toxic characters). A label always outranks the teacher.
    Run the same command again to resume after an interruption.
    """
    if values["base"] and values["init"]:
        raise click.UsageError("--init already names its base; leave out --base")
    for written in filter(None, (output, values["verdicts"])):
        options.refuse_overwriting(written, data)
    records = [r for file in _read_files(data, needs_labels=not teacher) for r in file]
    records = [record for record in records if record.text.strip()]

    from gta_server.evaluation.detection import Detection
    from gta_server.gate.adapter import Adapter
    from gta_server.gate.classifier import ClassifierGate
    from gta_server.gate.loading import adapter_path
    from gta_server.models.linear import Backend
    from gta_server.training.gate import Schedule, new_adapter, train_gate
    from gta_server.training.lessons import labelled_lesson
    from gta_server.training.teacher import Teacher, teach

    lessons = [labelled_lesson(record) for record in records if record.labelled]
    backend = Backend.choose(values["device"], trainable=True)
    if init := values["init"]:
        adapter = Adapter.load(adapter_path(init) or Path(init), backend.device)
    else:
        adapter = new_adapter(values["base"] or DEFAULT_BASE, backend, values["seed"])
    passing_notes = output.with_name(f"{output.name}.teacher")
    if teacher:
        labels = values["gate_labels"], values["gate_activation"]
        classifier = ClassifierGate(teacher, Backend.choose(values["device"]), *labels)
        lessons += teach(
            Teacher(classifier, values["teacher_threshold"]),
            [record.text for record in records if not record.labelled],
            values["verdicts"] or passing_notes,
        )
    outcome = train_gate(adapter, backend, lessons, options.pick(Schedule, values), output)
    passing_notes.unlink(missing_ok=True)

    if outcome.skipped:
        click.echo(
            f"Left out {outcome.skipped} toxic texts that outgrow a window and have no spans."
        )
    clean, toxic = outcome.clean_peaks, outcome.toxic_peaks
    click.echo(f"Wrote {output}. On held-out texts:")
    print_table(
        ["Clean", "Toxic", "AUC", "Recall", "False alarms"],
        [[len(clean), len(toxic), *Detection.of(clean, toxic, 0.5).cells()]],
    )


def _read_files(paths: Sequence[Path], *, needs_labels: bool) -> list[list[Record]]:
    """Where labels are needed, a folder's unlabelled files are passed over."""
    files = []
    for path in paths:
        for file in data_files(path) if path.is_dir() else [path]:
            records = read_records(file)
            if needs_labels and path.is_dir() and not any(r.labelled for r in records):
                click.echo(f"{file}: skipped, it has no labels", err=True)
                continue
            labels = Counter(r.label for r in records if needs_labels or r.labelled)
            counts = [f"{count} {label}" for label, count in labels.most_common(SHOWN_LABELS)]
            click.echo(one_line(", ".join([f"{file}: {len(records)} texts", *counts])), err=True)
            files.append(records)
    return files
