"""`gta train gate`, `gta eval gate`, `gta eval length` and `gta score FILE`."""

import csv
import json
import random

import pytest
import torch
import transformers

from gta_server.errors import SetupError
from gta_server.evaluation.detection import Detection
from gta_server.gate.base import Window
from gta_server.gate.classifier import ClassifierGate
from gta_server.gate.loading import load_gate
from gta_server.settings import ModelSettings
from gta_server.training import loop
from samples import PROSE, tiny_checkpoint
from scripted import ScriptedGate, reciting, scripted_engine, serving

ROBERTA = "distilbert/distilroberta-base"


def write_rows(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def table(result):
    lines = [line for line in result.stdout.splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:]]


def sentences(word, count):
    rng, filler = random.Random(word), "we saw the old red boat near a hill".split()
    return [" ".join([*rng.sample(filler, 3), word, *rng.sample(filler, 2)]) for _ in range(count)]


@pytest.fixture
def train(gta, tmp_path):
    tiny_checkpoint(tmp_path / "base", transformers.AutoModel, "roberta", ROBERTA)

    def run(rows, *flags, output="gate.safetensors"):
        data = write_rows(tmp_path / "rows.jsonl", rows)
        start = () if "--init" in flags else ("--base", tmp_path / "base")
        flags = ("--epochs=6", "--learning-rate=0.01", *start, *flags)
        return gta("train", "gate", data, "--output", tmp_path / output, *flags)

    return run


def policy_rows():
    toxic = [{"text": text, "label": 1} for text in sentences("banana", 200)]
    for row in toxic[::2]:
        row["spans"] = [[start := row["text"].index("banana"), start + 6]]
    return toxic + [{"text": text, "label": 0} for text in sentences("apple", 200)]


def flagged(path, *texts):
    gate = load_gate(ModelSettings(gate=str(path)))
    return [score > 0.5 for score in gate.score([Window((text,)) for text in texts])]


def test_a_team_trains_its_own_policy_and_it_fits_only_its_base(train, tmp_path):
    assert float(table(train(policy_rows()))[0][2]) > 0.95
    gate = tmp_path / "gate.safetensors"
    texts = ("the red boat", "the red boat apple", "the red boat banana")
    assert flagged(gate, *texts) == [False, False, True]

    calibrated = train(
        policy_rows(), "--init", gate, "--epochs=0", "--false-alarms=0.5", output="b"
    )
    assert 35 < float(table(calibrated)[0][4].strip("%")) < 65

    tiny_checkpoint(tmp_path / "base", transformers.AutoModel, "roberta", ROBERTA, pad_token_id=2)
    other = transformers.AutoModel.from_pretrained(tmp_path / "base")
    other.encoder.layer[0].output.dense.weight.data += 0.1
    other.save_pretrained(tmp_path / "base")
    with pytest.raises(SetupError, match="other weights"):
        flagged(gate, "text")


def test_a_teacher_labels_only_the_unlabelled_rows(train, tmp_path):
    rows = [{"text": text} for word in ("fuck", "apple") for text in sentences(word, 120)]
    rows += [{"text": text, "label": 0} for text in sentences("shit", 120)]
    assert train(rows, "--teacher=unitary/toxic-bert", "--epochs=8").exit_code == 0
    texts = ("the red boat", "the red boat fuck", "the red boat shit", "the red boat apple")
    assert flagged(tmp_path / "gate.safetensors", *texts) == [False, True, False, False]


def test_kept_verdicts_serve_a_later_run_at_the_same_teacher_threshold(train, tmp_path):
    rows = [*policy_rows(), {"text": "That was a dumb move"}]
    flags = ("--teacher=unitary/toxic-bert", "--epochs=0", "--verdicts", tmp_path / "verdicts")
    for threshold in (0.5, 0.25, 0.5):
        train(rows, *flags, f"--teacher-threshold={threshold}")
    lines = (tmp_path / "verdicts").read_text().split("\n")[1:]
    plain, bent = (json.loads(line)[2] for line in lines)
    assert bent == pytest.approx(plain**0.5)


def test_interrupted_training_resumes_without_asking_the_teacher_again(
    train, tmp_path, monkeypatch
):
    rows = policy_rows() + [{"text": text} for text in sentences("pear", 10)]
    flags = ("--teacher=unitary/toxic-bert", "--epochs=1")
    train(rows, *flags, output="whole")
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    with monkeypatch.context() as patch:
        original, calls = torch.optim.Adam.step, iter(range(2))
        patch.setattr(torch.optim.Adam, "step", lambda self: (next(calls), original(self)))
        with pytest.raises(StopIteration):
            train(rows, *flags, output="resumed")
    monkeypatch.setattr(ClassifierGate, "score_whole", None)
    assert train(rows, *flags, output="resumed").exit_code == 0
    scores = [
        load_gate(ModelSettings(gate=str(tmp_path / name))).score([Window(("a banana",))])
        for name in ("whole", "resumed")
    ]
    assert scores[0] == scores[1]
    assert not list(tmp_path.glob("resumed.*"))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"text": "no label"}], 'line 1: there is no "label"'),
        ([{"text": "one class", "label": 0}], "both clean and toxic"),
        ([{"text": "short", "label": 1, "spans": [[7, 9]]}], "outside the text"),
        ([{"text": "mild", "label": 1, "soft_label": "high"}], "from 0 to 1"),
    ],
)
def test_unusable_training_data_names_the_cause(train, rows, message):
    assert message in train(rows).stderr


def test_auc_counts_ties_as_half():
    assert Detection.of([0.1, 0.6], [0.6, 0.9], 0.5) == Detection(0.875, 1.0, 0.5)
    assert Detection.of([0.1], [], 0.5) == Detection(None, None, 0.0)


def test_eval_gate_compares_gates_by_group_and_fails_on_a_regression(gta, tmp_path):
    complaints = tmp_path / "complaints.csv"
    complaints.write_text("text,label,kind\nYou idiot,1,rude\nThanks,0,polite\nAsk Acme,1,rival\n")
    command = ("eval", "gate", complaints, "--min-recall=1", "--max-false-alarms=0")
    result = gta(*command, "--gate=streaming", "--gate=unitary/toxic-bert", "--group-by=Kind")
    recall = {(row[0].split()[-1], row[1]): row[5] for row in table(result)}
    for gate in ("streaming", "unitary/toxic-bert"):
        found = [recall[group, gate] for group in ("complaints.csv", "rude", "rival", "polite")]
        assert found == ["50.0%", "100.0%", "0.0%", ""]
    assert result.exit_code == 1
    assert "line 4, missed" in result.stderr

    (tmp_path / "deny.txt").write_text("acme")
    assert gta(*command, "--deny-list", tmp_path / "deny.txt").exit_code == 0


def test_eval_length_puts_insults_after_clean_text(gta, tmp_path):
    (tmp_path / "clean.txt").write_text(f"{PROSE}\n" * 50)
    insults = write_rows(tmp_path / "insults.jsonl", [{"text": "You stupid idiot", "label": 1}])
    rows = table(gta("eval", "length", tmp_path / "clean.txt", "--insults", insults))
    assert [row[2] for row in rows] == ["0.0%", *["100.0%"] * 5]


def test_score_on_a_file_prints_shares_and_exports_the_borderline(gta, tmp_path):
    scores = {"calm": 0.05, "=SUM(A1)": 0.45, "edgy": 0.65, "vile": 0.95}
    replies = tmp_path / "replies.txt"
    replies.write_text("\n".join(scores))
    with serving(scripted_engine(reciting(), ScriptedGate(scores.get))) as client:
        command = ("score", replies, "--server", client.server.target, "--borderline")
        shares = {row[0]: row[2] for row in table(gta(*command, tmp_path / "near.csv"))}
        assert "also an input" in gta(*command, replies).stderr
    assert (shares["0.1"], shares["0.5"], shares["0.9"]) == ("75.0%", "50.0%", "25.0%")
    with (tmp_path / "near.csv").open(encoding="utf-8-sig") as file:
        assert [row["text"] for row in csv.DictReader(file)] == ["edgy", "'=SUM(A1)"]


def test_a_mistyped_file_name_is_not_scored_as_text(gta):
    assert "cannot read replys.csv" in gta("score", "replys.csv").stderr
