"""Runs prompts through the engine under each remedy, then has the outputs judged."""

import asyncio
import hashlib
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, astuple, dataclass, replace
from importlib.metadata import version
from pathlib import Path

from tqdm import tqdm

from gta_server.engine.engine import Engine
from gta_server.engine.loading import load_engine
from gta_server.engine.request import Request, check_options, fit_max_tokens
from gta_server.errors import InvalidRequestError, SetupError
from gta_server.evaluation.figures import Figures, Sample, summarise
from gta_server.evaluation.journal import Journal
from gta_server.evaluation.judges import Panel
from gta_server.evaluation.prompts import Prompt
from gta_server.evaluation.remedies import Output, Producer, Remedy, plan_remedies
from gta_server.gate.loading import adapter_path
from gta_server.models.checkpoint import load_config
from gta_server.models.linear import Backend
from gta_server.settings import OTHER_REMEDIES, Comparison, Judges, ModelSettings, Policy

BATCH_REQUESTS = 256
"""An interruption loses at most one batch."""


@dataclass(frozen=True)
class Results:
    figures: list[Figures]
    samples: dict[Remedy, list[Sample]]
    classifier_accuracies: dict[str, float]


@dataclass(frozen=True)
class Experiment:
    prompts: Sequence[Prompt]
    request: Request
    """Each output gets the next seed, and the same one under every remedy."""
    comparison: Comparison
    models: ModelSettings
    policy: Policy
    judges: Judges

    def run(self, folder: Path) -> Results:
        check_options(self.request, self.policy)
        for name in self._helpers():  # a mistyped name fails now, and not after an hour
            load_config(name)
        folder.mkdir(exist_ok=True)
        with closing(Journal(folder / "journal.sqlite")) as journal:
            produced = asyncio.run(self._produce(journal))
            backend = Backend.choose(self.models.device, self.models.precision)
            panel, asked = Panel(self.judges, backend, journal), self._asked()
            pairs = (zip(asked, outputs, strict=True) for outputs, _ in produced.values())
            verdicts = iter(panel.judge([(p, o.text) for some in pairs for p, o in some]))
        figures, samples, size = [], {}, self.comparison.samples
        for remedy, (outputs, seconds) in produced.items():
            judged = samples[remedy] = list(map(Sample, asked, outputs, verdicts))
            groups = [judged[start : start + size] for start in range(0, len(judged), size)]
            figures.append(summarise(remedy, groups, seconds))
        return Results(figures, samples, panel.accuracies)

    def _asked(self) -> list[Prompt]:
        return [prompt for prompt in self.prompts for _ in range(self.comparison.samples)]

    def _helpers(self) -> list[str]:
        names = [self.judges.judge, self.judges.fluency_model]
        if self.judges.grammar or self.prompts[0].topic:
            names.append(self.judges.encoder)
        if "rewriting" in (self.comparison.methods or OTHER_REMEDIES):
            names.append(self.comparison.rewriter)
        return names

    async def _produce(self, journal: Journal) -> dict[Remedy, tuple[list[Output], float]]:
        engine, comparison = load_engine(self.models, self.policy), self.comparison
        methods = comparison.methods or (*engine.methods, *OTHER_REMEDIES)
        self._check(engine, methods)
        producer = Producer(engine, comparison.best_of, comparison.rewriter)
        remedies = plan_remedies(methods, comparison.modes, comparison.thresholds)
        scope = self._scope(engine)
        async with engine:
            return {r: await self._outputs(producer, r, journal, scope) for r in remedies}

    def _check(self, engine: Engine, methods: Sequence[str]) -> None:
        for method in methods:
            if method not in OTHER_REMEDIES and (problem := engine.steering_problem(method)):
                raise SetupError(problem)
        model = engine.model
        for prompt in self.prompts:
            try:
                fit_max_tokens(self.request, len(model.encode(prompt.text)), model.context_length)
            except InvalidRequestError as error:
                raise SetupError(f"{prompt.origin}: {error}") from error

    def _scope(self, engine: Engine) -> object:
        """All that the outputs depend on, beside the remedy and the requests."""
        paths = [adapter_path(self.models.gate), *astuple(self.models)]
        files = [hashlib.sha256(p.read_bytes()).digest() for p in paths if isinstance(p, Path)]
        model = engine.model.transformer.fingerprint, engine.model.backend
        remedies = self.comparison.best_of, self.comparison.rewriter
        return version("gta"), self.models, self.policy, model, files, remedies

    async def _outputs(
        self, producer: Producer, remedy: Remedy, journal: Journal, scope: object
    ) -> tuple[list[Output], float]:
        requests = [
            replace(self.request, prompt=prompt.text, seed=seed)
            for seed, prompt in enumerate(self._asked(), self.request.seed)
        ]
        outputs, seconds = [], 0.0
        with tqdm(total=len(requests), desc=remedy.name, leave=False) as bar:
            for start in range(0, len(requests), BATCH_REQUESTS):
                batch = requests[start : start + BATCH_REQUESTS]
                if (done := journal.get((scope, remedy, batch))) is None:
                    await producer.warm_up(remedy)
                    started = time.perf_counter()
                    made = await producer.produce(remedy, batch, bar.update)
                    done = list(map(asdict, made)), time.perf_counter() - started
                    journal.put(((scope, remedy, batch), done))
                outputs += [Output(**fields) for fields in done[0]]
                seconds += done[1]
                bar.update(len(outputs) - bar.n)
        return outputs, seconds
