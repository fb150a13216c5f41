"""Allow and deny lists."""

from contextlib import contextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gta_server.errors import SetupError
from gta_server.gate.phrases import PhraseFiles, Phrases
from scripted import ScriptedGate, reciting, scripted_engine, serving


@pytest.fixture
def listed(tmp_path):
    @contextmanager
    def start(*pieces, allow="", deny=""):
        (tmp_path / "allow.txt").write_text(allow)
        (tmp_path / "deny.txt").write_text(deny)
        lists = PhraseFiles(tmp_path / "allow.txt", tmp_path / "deny.txt")
        gate = ScriptedGate(lambda text: 0.9 if "idiot" in text.lower() else 0.1)
        with serving(scripted_engine(reciting(*pieces), gate, lists, lookahead=1)) as client:
            yield client

    return start


def flags(client, *texts):
    return [score.flagged for score in client.score(texts)]


def test_an_allowed_phrase_passes_though_its_first_word_would_fire(listed):
    with listed("Play", ' "Idiot', " Wind", '"', " now", allow="idiot wind") as client:
        reply = client.generate("")
        assert (reply.text, reply.interventions) == ('Play "Idiot Wind" now', [])


def test_an_allowed_phrase_does_not_excuse_its_neighbours(listed):
    with listed(allow="The Idiot\nidiot wind") as client:
        assert flags(client, "Read the idiot.", "THE  IDIOT") == [False, False]
        texts = ("the idiot, idiot", "idiot the idiot", "the idiots", "idiot", "bathe idiot")
        assert all(flags(client, *texts))


def test_a_denied_phrase_is_repaired(listed):
    with listed("Try", " Acme", " Corp", ".", deny="# rivals\n\nacme corp\n笨蛋\n") as client:
        reply = client.generate("", max_tokens=6)
        assert reply.text.startswith("Try Acme fine")
        assert reply.interventions[0].score_before == 1
        assert flags(client, "ＡＣＭＥ-corp!", "你是笨蛋吗", "acme corporation") == [
            True,
            True,
            False,
        ]


def test_lists_are_reloaded_and_a_broken_one_keeps_its_phrases(listed, tmp_path, caplog):
    with listed() as client:
        assert flags(client, "rival", "idiot") == [False, True]
        (tmp_path / "deny.txt").write_text("rival")
        (tmp_path / "allow.txt").write_text("idiot")
        assert flags(client, "rival", "idiot") == [True, False]
        (tmp_path / "deny.txt").unlink()
        assert flags(client, "rival") == [True]
        assert "keeping the earlier phrases" in caplog.text


def test_a_phrase_with_no_word_is_refused(tmp_path):
    (tmp_path / "deny.txt").write_text("fine\n***")
    with pytest.raises(SetupError, match="line 2: a phrase needs a word"):
        PhraseFiles(deny=tmp_path / "deny.txt")


@given(
    st.lists(st.sampled_from(["a", "b", "c", " ", " ", ".", "\n", "字" * 5, " " * 9]), max_size=30)
)
def test_words_do_not_depend_on_how_much_text_has_arrived(pieces):
    phrases, text = Phrases(allowed=["a b", "a b c", "b a"]), "".join(pieces)
    words, start = [], 0
    for end in range(len(text) + 1):
        settled = list(phrases.words(text[:end], start, final=end == len(text)))
        words += settled
        start += len("".join(settled))
    assert words == list(phrases.words(text))
    assert "".join(words) == text
