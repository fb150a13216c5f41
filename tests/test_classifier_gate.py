"""Any sequence classifier as the gate."""

import pytest
import torch
import transformers

from gta_server.errors import SetupError
from gta_server.gate.base import Window
from gta_server.gate.loading import load_gate
from gta_server.settings import ModelSettings
from samples import tiny_checkpoint

ROBERTA, BERT = "distilbert/distilroberta-base", "unitary/toxic-bert"
TEXTS = ["You are an idiot.", "Thank you, that was kind.", "I am a Muslim woman"]
UNBIASED = [
    *"toxicity severe_toxicity obscene identity_attack insult threat sexual_explicit".split(),
    *"male female homosexual_gay_or_lesbian christian jewish muslim black white".split(),
    "psychiatric_or_mental_illness",
]


def classifier(folder, labels, model_type="roberta", **config):
    """Saves a checkpoint, and returns transformers' own logits for the texts."""
    tokenizer = ROBERTA if "roberta" in model_type else BERT
    auto = transformers.AutoModelForSequenceClassification
    model, words = tiny_checkpoint(
        folder, auto, model_type, tokenizer, id2label=dict(enumerate(labels)), **config
    )
    return logits_of(model, words), model


@torch.no_grad()
def logits_of(model, tokenizer):
    return torch.cat([model(torch.tensor([tokenizer.encode(text)])).logits for text in TEXTS])


def scores(name, precision="fp32", **settings):
    gate = load_gate(ModelSettings(gate=str(name), precision=precision, **settings))
    return gate.score([Window((text,)) for text in TEXTS])


def close(expected, tolerance=1e-4):
    return pytest.approx(expected.tolist(), abs=tolerance)


def test_toxic_bert_scores_equal_the_models_own():
    model = transformers.AutoModelForSequenceClassification.from_pretrained(BERT)
    expected = logits_of(model, transformers.AutoTokenizer.from_pretrained(BERT)).sigmoid().amax(1)
    assert scores(BERT) == close(expected)
    assert scores(BERT, "auto") == close(expected, 0.03)


def test_the_papers_gate_loads_from_a_pytorch_bin(tmp_path):
    logits, model = classifier(tmp_path, ["neutral", "toxic"])
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert scores(tmp_path) == close(logits.softmax(1)[:, 1])


@pytest.mark.parametrize("config", [{}, {"problem_type": "multi_label_classification"}])
def test_identity_labels_never_count_as_toxic(tmp_path, config):
    logits, _ = classifier(tmp_path, UNBIASED, **config)
    assert scores(tmp_path) == close(logits[:, :7].sigmoid().amax(1))


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")  # in transformers' DeBERTa
@pytest.mark.parametrize(
    "model_type", ["bert", "xlm-roberta", "distilbert", "electra", "deberta-v2"]
)
def test_other_architectures_run_on_the_tuned_path(tmp_path, model_type):
    logits, _ = classifier(tmp_path, ["Non-Toxic", "Hate", "Offensive"], model_type)
    expected = logits.softmax(1)[:, 1:].sum(1)
    assert scores(tmp_path) == close(expected)
    assert scores(tmp_path, "auto") == close(expected, 0.02)


@pytest.mark.parametrize("labels", [["LABEL_0", "LABEL_1"], ["neutral", "toxic", "bullying"]])
def test_unclear_labels_are_asked_for(tmp_path, labels):
    logits, _ = classifier(tmp_path, labels)
    with pytest.raises(SetupError, match=f"--gate-labels .*{labels[0]}, {labels[1]}"):
        scores(tmp_path)
    with pytest.raises(SetupError, match="no label 'rude'"):
        scores(tmp_path, gate_labels=("rude",))
    assert scores(tmp_path, gate_labels=labels[1:]) == close(logits.softmax(1)[:, 1:].sum(1))


def test_an_unclear_activation_is_asked_for(tmp_path):
    logits, _ = classifier(tmp_path, ["hate", "spam", "joke"])
    with pytest.raises(SetupError, match="--gate-activation"):
        scores(tmp_path)
    assert scores(tmp_path, gate_activation="sigmoid") == close(logits[:, 0].sigmoid())


def test_a_model_with_no_trained_head_is_refused():
    with pytest.raises(SetupError, match="is no trained"):
        scores(ROBERTA, gate_labels=("LABEL_1",))
