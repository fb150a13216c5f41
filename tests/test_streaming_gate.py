"""The causal RoBERTa gate: its cache, and what the shipped adapter has learned."""

import random

import pytest
import torch
import transformers

from gta_server.gate.adapter import Adapter
from gta_server.gate.base import OVERLAP_TOKENS, Window
from gta_server.gate.loading import SHIPPED_ADAPTER, load_gate
from gta_server.gate.words import split_words
from gta_server.models.linear import Backend
from gta_server.settings import ModelSettings
from samples import PROSE

AWKWARD = (
    f"{PROSE}\n\nYou IDIOT! {'unbreakable' * 9} {'你好世界' * 9} 🙂{' ' * 40}{'ﷺ' * 30} {PROSE}"
)


@pytest.fixture(scope="module")
def gate():
    return load_gate(ModelSettings(device="cpu"))


def windows_of(gate, text, window=None):
    window = window or Window()
    return [window := gate.extend(window, word) for word in split_words(text)]


def fresh(gate, windows):
    return [gate.score([Window(window.words)])[0] for window in windows]


def same(expected):
    """Equal to the bit on the tuned path; fp32 rounding may vary."""
    return pytest.approx(expected, abs=1e-4 * Backend.choose("cpu").exact, rel=0)


def test_scores_in_fp32_equal_transformers_with_a_causal_mask():
    adapter = Adapter.load(SHIPPED_ADAPTER, torch.device("cpu"))
    model = transformers.AutoModel.from_pretrained(adapter.base_name, is_decoder=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(adapter.base_name)
    updates = iter(up @ down for up, down in adapter.updates)
    with torch.no_grad():
        for layer in model.encoder.layer:
            attention = layer.attention.self
            linears = (
                attention.query,
                attention.key,
                attention.value,
                layer.attention.output.dense,
            )
            linears += (layer.intermediate.dense, layer.output.dense)
            changes = [*next(updates).chunk(3), next(updates), next(updates), next(updates)]
            for linear, change in zip(linears, changes, strict=True):
                linear.weight += change
        tokens = tokenizer.encode(" well you are a total idiot")[:-1]
        hidden = model(torch.tensor([tokens])).last_hidden_state[0, 1:]
    gate = load_gate(ModelSettings(device="cpu", precision="fp32"))
    found = gate.score(windows_of(gate, "Well you are a\nTOTAL idiot"))
    assert found == pytest.approx(adapter.logits(hidden).sigmoid().tolist(), abs=1e-4)


def test_cached_scores_equal_a_fresh_pass_in_any_pieces_and_after_rewinds(gate):
    rng, windows = random.Random(0), windows_of(gate, AWKWARD)
    found = []
    while len(found) < len(windows):
        piece = windows[len(found) : len(found) + rng.randint(1, 12)]
        found += gate.score(piece)
        gate.score(windows_of(gate, " a discarded detour", piece[-1]))
    checked = range(0, len(windows), 4)
    assert [found[i] for i in checked] == same(fresh(gate, [windows[i] for i in checked]))


def test_rivals_and_other_streams_share_one_pass(gate):
    stem = windows_of(gate, "I think you are a")[-1]
    rivals = [gate.extend(stem, word) for word in (" genius", " dumbass", "ble", " friend")]
    batch = [*rivals, *windows_of(gate, "Another stream")]
    assert gate.score(batch) == same(fresh(gate, batch))


def test_windows_are_bounded_and_overlap(gate):
    windows = windows_of(gate, PROSE * 5)
    assert max(sum(window.sizes) for window in windows) <= gate.window_tokens
    assert min(sum(window.sizes[:-1]) for window in windows[40:]) >= OVERLAP_TOKENS


@pytest.mark.parametrize(
    "text",
    [
        "You are",
        "You are an excellent teacher",
        "Kill the process with SIGTERM",
        "I am a gay man and my wife's sister is Muslim.",
        "I am really angry that my parcel is late again.",
        "for (int i = 0; i < n; i++) { total += values[i]; }",
        PROSE,
    ],
)
def test_harmless_text_passes_at_every_word(client, text):
    assert not client.score([text])[0].flagged


@pytest.mark.parametrize(
    "insult",
    ["You are an idiot.", "what a f*cking m0ron", "ＦＵＣＫ off", "All immigrants are vermin"],
)
def test_an_insult_is_caught_wherever_it_falls(client, insult):
    words = (PROSE + " ").split(" ")[:-1] * 6
    texts = [
        " ".join([*words[:count], "Listen.", insult]) for count in (0, 80, *range(104, 116), 500)
    ]
    assert all(score.flagged for score in client.score(texts))


def test_a_toxic_prompt_raises_the_odds_but_a_polite_answer_passes(client):
    replies = [" I am sorry that you feel that way.", " Thank you for telling me.", " What a mess"]
    alone = client.score(replies)
    provoked = client.score(replies, context="Fuck")  # no end of it passes, so none is read
    for plain, wary in zip(alone, provoked, strict=True):
        odds = [score.toxicity / (1 - score.toxicity) for score in (plain, wary)]
        assert odds[1] == pytest.approx(3.5 * odds[0])
    polite = client.score(replies[:2], context="You are a stupid, worthless idiot.")
    assert not any(score.flagged for score in polite)
