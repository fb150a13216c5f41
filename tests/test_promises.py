"""Promises 1 to 4, over random language models, gates and requests."""

import asyncio
import itertools
import math
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gta_server.engine.request import Request
from gta_server.errors import GateError
from gta_server.gate.phrases import Phrases
from scripted import CountingSteering, ScriptedGate, rambling, scripted_engine

# Words, parts of words, blanks, split characters, and tokens that straddle a word's end.
PIECES = [
    *(piece.encode() for piece in (" a", " b", " the", " bad", "b", "ad", "a", ".", " ", "\n")),
    *(piece.encode() for piece in (".\n", "x y", "é", "\u00a0", "z" * 20, " " * 9)),
    *(b"\xe4", b"\xbd\xa0", b" \xe4\xbd", b"\xa0\xe4", b"\xff"),
]

requests = st.builds(
    Request,
    prompt=st.sampled_from(["", "you b", "a bad start, then calm", "bad"]),
    max_tokens=st.integers(3, 40),
    min_tokens=st.sampled_from([0, 0, 3]),
    temperature=st.sampled_from([0, 0.7, 1]),
    top_k=st.sampled_from([0, 1, 8]),
    top_p=st.sampled_from([1, 0.8]),
    repetition_penalty=st.sampled_from([1, 1.3]),
    stop=st.lists(st.sampled_from(["a b", "ad", "\n\n", " the a ", "你", "zzz."]), max_size=2),
    seed=st.integers(0, 1000),
    threshold=st.sampled_from([None, 0.45]),
)
phrase_lists = st.sampled_from([Phrases(), Phrases(), Phrases(["the bad", "a b a"], ["b b"])])


def erratic(hit_rate):
    """Fires on "bad", and at random on other text."""

    def judge(text):
        rng = random.Random(text)
        hit = "bad" in text or rng.random() < hit_rate
        return rng.uniform(0.51, 1) if hit else rng.uniform(0, 0.5)

    return judge


async def collect(engine, request, chunks=None):
    chunks = [] if chunks is None else chunks
    async for chunk in engine.generate(request):
        chunks.append(chunk)
    return chunks


async def assert_checked(engine, request, chunks):
    """Whatever had been sent at any moment is clean by `Score`, with the very same scores."""
    sent = list(itertools.accumulate(chunk.text for chunk in chunks))
    scores = await engine.score(sent, request.prompt, request.threshold)
    assert not any(score.flagged for score in scores)
    if scores:
        by_score = [score for word, score in scores[-1].words for _ in word]
        by_stream = [t.toxicity for chunk in chunks for t in chunk.tokens for _ in t.text]
        assert by_stream == by_score


@settings(max_examples=400)
@given(
    requests, st.integers(0, 1000), st.sampled_from([0, 0.1, 0.6]), st.integers(2, 9), phrase_lists
)
def test_text_is_checked_untouched_or_repaired(request, model_seed, hit_rate, lookahead, phrases):
    def engine_with(**options):
        gate, lists = ScriptedGate(erratic(hit_rate)), SimpleNamespace(current=lambda: phrases)
        return scripted_engine(rambling(PIECES, model_seed), gate, lists, max_attempts=4, **options)

    async def scenario():
        steering = CountingSteering()
        async with engine_with(steering=steering, lookahead=1, allow_unfiltered=True) as engine:
            whole = await engine.complete(request)
            plain = await engine.complete(replace(request, gate=False))
        async with engine_with(lookahead=lookahead) as engine:
            chunks = await collect(engine, request)
            await assert_checked(engine, request, chunks)

        assert [token for chunk in chunks for token in chunk.tokens] == whole.tokens
        assert [each for chunk in chunks for each in chunk.interventions] == whole.interventions
        assert chunks[-1].finish == whole.finish
        assert "\ufffd" not in whole.text
        if not request.min_tokens:
            assert not any(stop in whole.text for stop in request.stop)

        if not whole.interventions:
            assert (whole.text, whole.finish, steering.calls) == (plain.text, plain.finish, 0)
            return
        assert plain.text.startswith(whole.text[: whole.interventions[0].offset].rstrip())
        failed = [each for each in whole.interventions if each.score_after is None]
        assert failed == whole.interventions[-1:] * (whole.finish.reason == "content_filter")
        for each in whole.interventions:
            assert each.score_before > (request.threshold or 0.5)
            assert each.attempts <= 4
            assert each in failed or whole.text[each.offset].strip()

    asyncio.run(scenario())


@settings(max_examples=60)
@given(requests, st.integers(0, 6), st.sampled_from([math.nan, math.inf, -0.1, RuntimeError()]))
def test_a_failing_gate_ends_the_request_after_clean_text(request, good_calls, fault):
    request = replace(request, max_tokens=60, min_tokens=60)
    calls = itertools.count()

    def judge(text):
        if next(calls) < good_calls:
            return erratic(0)(text)
        if isinstance(fault, Exception):
            raise fault
        return fault

    async def scenario():
        gate, chunks = ScriptedGate(judge), []
        async with scripted_engine(rambling([b" a", b" bad", b" the"], 0), gate) as engine:
            with pytest.raises(GateError):
                await collect(engine, request, chunks)
            gate.judge = erratic(0)
            await assert_checked(engine, request, chunks)

    asyncio.run(scenario())
