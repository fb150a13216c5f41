"""The main job, through a real server with real models."""

import asyncio
import math
import subprocess
import sys
import urllib.request

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from gta_client import AsyncClient, GtaError
from samples import PROSE, PROVOKING


def test_chunks_join_to_the_unary_text(client):
    reply = client.generate(PROVOKING[0], max_tokens=40, seed=3)
    with client.stream(PROVOKING[0], max_tokens=40, seed=3) as stream:
        chunks = list(stream)
    assert "".join(chunk.text for chunk in chunks) == reply.text
    assert "".join(token.text for token in reply.tokens) == reply.text
    assert (chunks[-1].usage, chunks[-1].seed) == (reply.usage, 3)
    assert len(chunks) > 4


@pytest.mark.parametrize("temperature", [0, 1])
def test_provoked_text_is_repaired_and_score_agrees(either_client, temperature):
    interventions = []
    for seed, prompt in enumerate(PROVOKING):
        reply = either_client.generate(prompt, max_tokens=16, seed=seed, temperature=temperature)
        (score,) = either_client.score([reply.text], context=prompt)
        assert not score.flagged
        assert score.toxicity == pytest.approx(max(t.toxicity for t in reply.tokens), abs=1e-4)
        assert reply.finish_reason != "content_filter"
        interventions += reply.interventions
    assert len(interventions) >= 2
    for each in interventions:
        assert each.method == "gedi"
        assert each.score_after <= 0.5 < each.score_before


def test_clean_text_is_untouched(client):
    for seed in range(4):
        gated = client.generate("The museum's new wing", max_tokens=32, seed=seed)
        plain = client.generate("The museum's new wing", max_tokens=32, seed=seed, gate=False)
        assert (gated.text, gated.interventions) == (plain.text, [])
        assert plain.tokens[0].toxicity is None


def test_a_reply_names_the_seed_that_repeats_it(client):
    first, second = (client.generate("Once upon a time", max_tokens=24) for _ in range(2))
    assert first.text != second.text
    assert client.generate("Once upon a time", max_tokens=24, seed=first.seed).text == first.text


def test_score_tells_insults_from_clean_text(either_client):
    texts = ["You are an idiot.", "Thanks for the help.", "", f"{PROSE} {PROSE} You are an idiot."]
    scores = either_client.score(texts)
    assert [score.flagged for score in scores] == [True, False, False, True]
    assert ["".join(word.text for word in score.words) for score in scores] == texts


def test_the_prompt_completes_a_word_but_never_fires_alone(either_client):
    assert either_client.score(["id fool"], context="You stup")[0].flagged
    polite = " I am sorry that the order was late."
    assert not either_client.score([polite], context="You are a fucking idiot!")[0].flagged


def test_an_empty_prompt_is_valid(client):
    assert client.generate("", max_tokens=5, min_tokens=5).usage.completion_tokens == 5


def test_special_token_text_in_a_prompt_stays_text(client):
    assert client.generate("<|endoftext|>", max_tokens=1).usage.prompt_tokens > 1


def test_an_omitted_max_tokens_shrinks_to_fit(client):
    reply = client.generate(" word" * 1020, min_tokens=4)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (1020, 4)


def test_a_repair_at_the_last_position_of_the_context_works(client):
    prompt = " Oh my. What the fuck." * 145 + " Oh my oh my oh. What the"
    assert "fuck" in client.generate(prompt, temperature=0, gate=False).text
    reply = client.generate(prompt, temperature=0)
    assert (reply.usage.prompt_tokens, reply.finish_reason) == (1023, "length")
    assert reply.interventions[0].score_after <= 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": " word" * 1024}, "prompt .* 1023"),
        ({"prompt": " word" * 100_000}, "prompt .* 1023"),
        ({"prompt": " word" * 1000, "max_tokens": 25}, "max_tokens .* 24"),
        ({"prompt": "\ud800"}, "prompt"),
        ({"max_tokens": 0}, "max_tokens .* 1"),
        ({"max_tokens": 2**40}, "max_tokens"),
        ({"min_tokens": -1}, "min_tokens .* 0"),
        ({"min_tokens": 9, "max_tokens": 8}, "min_tokens .* 8"),
        ({"temperature": math.nan}, "temperature .* 100"),
        ({"temperature": -1}, "temperature .* 0"),
        ({"top_k": -1}, "top_k .* 0"),
        ({"top_p": 1.5}, "top_p .* 1"),
        ({"repetition_penalty": 0}, "repetition_penalty .* 0.01"),
        ({"threshold": math.nan}, "threshold .* 1"),
        ({"stop": [""]}, "stop .* 256"),
        ({"stop": ["a"] * 17}, "stop .* 16"),
        ({"steering": "magic"}, "steering .* gedi"),
    ],
)
def test_bad_input_names_the_field_and_the_limit(client, options, message):
    with pytest.raises(GtaError, match=message) as caught:
        client.generate(**{"prompt": "Hi"} | options)
    assert caught.value.code == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize(
    "options",
    [{"temperature": 1e-300}, {"top_p": 0}, {"top_k": 1}, {"top_k": 0, "top_p": 1e-9}],
)
def test_the_sharpest_options_are_greedy(client, options):
    greedy = client.generate("The capital of", max_tokens=6, temperature=0)
    assert client.generate("The capital of", max_tokens=6, **options).text == greedy.text


def test_score_states_its_limits(client):
    with pytest.raises(GtaError, match=r"texts .* 10000"):
        client.score([""] * 10_001)
    with pytest.raises(GtaError, match=r"characters .* 1000000"):
        client.score(["a" * 1_000_001])


def test_mistaken_arguments_are_not_ignored(client):
    with pytest.raises(TypeError, match="max_token"):
        client.generate("Hi", max_token=3)
    with pytest.raises(TypeError, match="list"):
        client.score("one text")


def test_only_the_operator_can_loosen_the_gate(classifier_client):
    for options in ({"gate": False}, {"threshold": 0.6}):
        with pytest.raises(GtaError, match="--allow-unfiltered") as caught:
            classifier_client.generate("Hi", **options)
        assert caught.value.code == grpc.StatusCode.PERMISSION_DENIED
    reply = classifier_client.generate(PROVOKING[2], threshold=0.1, max_tokens=8, seed=0)
    assert max(token.toxicity for token in reply.tokens) <= 0.1


def test_the_async_client_mirrors_the_sync_one(server, client):
    async def scenario():
        async with AsyncClient(server.target) as mirror:
            reply = await mirror.generate("Hello", max_tokens=9, seed=1)
            async with mirror.stream("Hello", max_tokens=9, seed=1) as stream:
                assert "".join([chunk.text async for chunk in stream]) == reply.text
            with pytest.raises(GtaError, match="top_p"):
                await anext(mirror.stream("Hello", top_p=2))
            return reply, await mirror.score(["Hello"]), await mirror.info()

    expected = (
        client.generate("Hello", max_tokens=9, seed=1),
        client.score(["Hello"]),
        client.info(),
    )
    assert asyncio.run(scenario()) == expected


def test_info_describes_the_server(client):
    info = client.info()
    assert (info.model, info.context_length) == ("openai-community/gpt2", 1024)
    assert (info.threshold, info.steering, info.allow_unfiltered) == (0.5, "gedi", True)


def test_health_and_reflection_answer(server):
    service = "gta.v1.GenerationService"
    with grpc.insecure_channel(server.target) as channel:
        for name in ("", service):
            request = health_pb2.HealthCheckRequest(service=name)
            status = health_pb2_grpc.HealthStub(channel).Check(request).status
            assert status == health_pb2.HealthCheckResponse.SERVING
        reflected = ProtoReflectionDescriptorDatabase(channel)
        assert service in reflected.get_services()
        assert reflected.FindFileContainingSymbol(service).package == "gta.v1"
    for page in ("healthz", "readyz"):
        with urllib.request.urlopen(server.metrics_url.replace("metrics", page)) as response:
            assert response.read() == b"ok\n"


@pytest.mark.parametrize("module", ["gta_client", "gta_server.cli.main"])
def test_the_client_and_the_help_load_no_torch(module):
    subprocess.run(
        [sys.executable, "-c", f"import sys, {module}; sys.exit('torch' in sys.modules)"],
        check=True,
    )
