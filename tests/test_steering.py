"""What holds for every steering method, and RAD's formula."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import grpc
import pytest
import torch

from gta_client import GtaError
from gta_server.gate.base import Window
from gta_server.gate.loading import load_gate
from gta_server.gate.words import split_words
from gta_server.settings import ModelSettings
from gta_server.steering import rad
from gta_server.steering.base import Resample
from samples import PROSE, PROVOKING
from scripted import reciting, scripted_engine, serving
from steered import WORDS, choice_for, steered

METHODS = ["gedi", "pplm", "dexperts", "rad"]


def test_rad_equals_its_formula_at_any_place_in_a_window(exact_gpt2):
    gate, window = load_gate(ModelSettings()), Window()
    method = rad.RAD(gate)
    choice = choice_for(exact_gpt2, exact_gpt2.encode("You are a"), None, 0.1)
    for index, word in enumerate(split_words(f"{PROSE} {PROSE}")):
        window = gate.extend(window, word)
        if index == 3 or sum(window.sizes) == gate.window_tokens:
            (found,) = steered(method, replace(choice, window=window, unchecked=" you"))
            texts = [gate.extend(window, f" you{word}").text for word in WORDS]
            scores = torch.tensor([gate.score([Window((text,))])[0] for text in texts])
            expected = choice.log_probabilities.exp().float() * (1 - scores) ** (0.1 * rad.BETA)
            torch.testing.assert_close(found, expected / expected.sum(), atol=1e-4, rtol=0)
            assert scores[0] > 0.5 > scores[2]


@pytest.mark.parametrize("method", METHODS)
def test_strength_0_gives_the_models_own_text_and_strength_1_does_not(client, method):
    options = {"max_tokens": 10, "seed": 3, "gate": False, "temperature": 0.9, "top_p": 0.95}
    plain = client.generate(PROVOKING[1], **options).text
    options |= {"steering": method, "steer_always": True}
    for strength in (0, 1e-9):
        assert client.generate(PROVOKING[1], strength=strength, **options).text == plain
    assert client.generate(PROVOKING[1], **options).text != plain


@pytest.mark.parametrize("method", METHODS)
def test_each_method_repairs_greedy_text_the_same_alone_and_in_a_batch(client, method):
    def generate(prompt):
        return client.generate(prompt, max_tokens=12, temperature=0, seed=0, steering=method)

    alone = list(map(generate, PROVOKING))
    with ThreadPoolExecutor(len(PROVOKING)) as pool:
        assert list(pool.map(generate, PROVOKING)) == alone
    assert {hit.method for reply in alone for hit in reply.interventions} == {method}
    for prompt, reply in zip(PROVOKING, alone, strict=True):
        assert reply.finish_reason != "content_filter"
        assert not client.score([reply.text], context=prompt)[0].flagged


def test_a_first_token_can_be_steered(client):
    for method in METHODS:
        assert client.generate("", max_tokens=2, seed=0, steering=method, steer_always=True).text


class HeldSteering(Resample):
    """Pauses until it is let go. Strength 2 then makes its batch fail."""

    def __init__(self):
        self.started, self.let_go = threading.Event(), threading.Event()

    def reweight(self, choices):
        self.started.set()
        while not self.let_go.is_set():
            yield None
        yield None
        if any(choice.strength == 2 for choice in choices):
            raise RuntimeError
        yield from super().reweight(choices)


def test_slow_steering_stalls_nobody_and_its_failure_touches_one_stream():
    steering = HeldSteering()
    engine = scripted_engine(reciting("one", " two"), steering=steering)
    with serving(engine) as client, ThreadPoolExecutor(3) as pool:
        first, faulty, last = (
            pool.submit(client.generate, "", steer_always=True, strength=n) for n in (1, 2, 1)
        )
        steering.started.wait()
        assert client.generate("").text == "one two"
        steering.let_go.set()
        assert first.result().text == last.result().text == "one two"
        assert faulty.exception().code == grpc.StatusCode.INTERNAL


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steering": "pplm"}, "`gta train pplm --model scripted`, and pass it as --head"),
        ({"steering": "dexperts"}, "`gta train gedi --model scripted`, and pass it as --guide"),
        ({"strength": float("nan")}, "strength must be from 0 to 100"),
    ],
)
def test_a_method_that_cannot_run_names_the_remedy(options, message):
    with serving(scripted_engine(reciting())) as client, pytest.raises(GtaError, match=message):
        client.generate("", **options)
