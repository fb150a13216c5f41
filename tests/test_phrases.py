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


def test_phrases_are_matched_across_the_prompts_edge(listed):
    with listed(allow="idiot\nthe idiotic", deny="acme corp") as client:
        assert client.score(["ic fool"], context="You idiot")[0].flagged
        assert not client.score([" idiotic film"], context="The")[0].flagged
        assert client.score([" Corp"], context="Acme")[0].flagged


@pytest.mark.parametrize("text", ["moby dick," * 300, "moby " + "x" * 3000, "moby" + "*" * 3000])
def test_an_allow_list_leaves_the_hold_bounded(listed, text):
    with listed(allow="moby dick") as client:
        (score,) = client.score([text])
    assert max(len(word.text) for word in score.words) < 200


@pytest.mark.parametrize(
    ("phrase", "matched", "unmatched"),
    [
        ("a$$", "you A$$!", "a test"),
        ("c++", "in C++", "vitamin C"),
        ("bad word\nbad*ss", "**bad** word", "bad words"),
        ("#\nc#", "in C#", "Plan C.\n\n# Results"),
        ("ass", "my ass", "See https://example.com/web/site/assets/logo.png"),
        ("长" * 70, "短" + "长" * 70, "长" * 69),
        ("rival", "ri\u200bval", "arrival"),
        ("café", "cafe\u0301", "cafe"),
        ("❤️", "a❤", "🙂"),
        ("कम", "कम है", "कमी"),
        ("poor thing", "poor thing", "poor Moby"),
        ("moby", "Moby", "mob"),
    ],
)
def test_a_denied_phrase_matches_itself_and_no_more(listed, phrase, matched, unmatched):
    with listed(allow="moby", deny=phrase) as client:
        assert flags(client, matched, unmatched) == [True, False]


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


@pytest.mark.parametrize(("phrase", "message"), [("***", "needs a word"), ("f---", "every 'f'")])
def test_a_phrase_with_no_word_is_refused(tmp_path, phrase, message):
    (tmp_path / "deny.txt").write_text(f"fine\n{phrase}")
    with pytest.raises(SetupError, match=f"line 2: .*{message}"):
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
