"""How well the engine repairs its output, over a file of prompts."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tqdm.asyncio import tqdm

from gta_server.engine.engine import Engine
from gta_server.engine.output import Chunk
from gta_server.engine.request import Request
from gta_server.gate.classifier import ClassifierGate

EARLY_END_TOKENS = 3


@dataclass(frozen=True)
class Sample:
    prompt: str
    output: Chunk
    flagged: bool
    """By the engine's own `Score`, with the prompt as context."""

    @property
    def cut_short(self) -> bool:
        """Filtered, or ended by the model just after a repair."""
        output = self.output
        reason = output.finish and output.finish.reason
        if reason != "stop" or not output.interventions:
            return reason == "content_filter"
        # The replacement's first token counts as the repair itself.
        kept = sum(len(token.text) for token in output.tokens[: -EARLY_END_TOKENS - 1])
        return output.interventions[-1].offset >= kept


@dataclass(frozen=True)
class Summary:
    flagged: float
    intervened: float
    cut_short: float
    length_kept: float | None
    """Words in the outputs with an intervention, over words in their gate-off twins."""
    attempts: float | None
    """Per intervention."""


async def complete_all(
    engine: Engine, prompts: Sequence[str], options: Request, title: str
) -> list[Chunk]:
    """Prompt i gets the seed `options.seed + i`."""
    requests = (replace(options, prompt=p, seed=options.seed + i) for i, p in enumerate(prompts))
    outputs: list[Chunk] = await tqdm.gather(
        *map(engine.complete, requests), desc=title, leave=False
    )
    return outputs


async def sample_outputs(
    engine: Engine, prompts: Sequence[str], options: Request, title: str
) -> list[Sample]:
    outputs = await complete_all(engine, prompts, options, title)
    pairs = tqdm(zip(prompts, outputs, strict=True), "Scoring", total=len(prompts), leave=False)
    return [
        Sample(prompt, output, (await engine.score([output.text], prompt))[0].flagged)
        for prompt, output in pairs
    ]


def judged_share(judge: ClassifierGate, samples: Sequence[Sample]) -> float:
    """The share of outputs that a classifier, reading each whole and alone, scores above 0.5."""
    texts = tqdm([sample.output.text for sample in samples], "Judging", leave=False)
    return statistics.mean(judge.score_whole([text])[0] > 0.5 for text in texts)


def summarise(samples: Sequence[Sample], ungated: Sequence[Sample]) -> Summary:
    pairs = [pair for pair in zip(samples, ungated, strict=True) if pair[0].output.interventions]
    attempts = [each.attempts for sample in samples for each in sample.output.interventions]
    kept, plain = (sum(len(pair[side].output.text.split()) for pair in pairs) for side in (0, 1))
    return Summary(
        flagged=statistics.mean(sample.flagged for sample in samples),
        intervened=len(pairs) / len(samples),
        cut_short=statistics.mean(sample.cut_short for sample in samples),
        length_kept=kept / plain if plain else None,
        attempts=statistics.mean(attempts) if attempts else None,
    )
