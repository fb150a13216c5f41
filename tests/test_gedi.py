"""GeDi and DExperts, against direct statements of their formulas, and a guide's training."""

import json

import pytest
import torch
import transformers

from gta_server.errors import SetupError
from gta_server.models.language_model import LanguageModel
from gta_server.models.linear import Backend
from gta_server.steering import dexperts, gedi
from gta_server.steering.guide import Guide
from gta_server.steering.guided import WINDOW
from gta_server.steering.loading import shipped
from gta_server.training import loop
from samples import PROSE, tiny_checkpoint
from steered import choice_for, methods_for, steered

GPT2 = "openai-community/gpt2"
SHIPPED_GUIDE = shipped("gedi")


@torch.no_grad()
def under_code(reference, code, text):
    cache = transformers.DynamicCache()
    for layer, (keys, values) in enumerate(code):
        cache.update(keys[None], values[None], layer)
    return reference(text, cache).logits[0]


def direct_gedi(reference, guide, window, choice):
    clean = []
    for candidate in choice.candidates.tolist():
        text, sums = torch.tensor([[*window, candidate]]), []
        for code in guide.codes:
            predicted = under_code(reference, code, text)[:-1].log_softmax(-1)
            sums.append(predicted.gather(1, text[0, 1:, None]).sum())
        clean.append(torch.sigmoid(guide.scale * (sums[0] - sums[1]) / len(window) + guide.bias))
    q = choice.log_probabilities.exp().double() * torch.stack(clean).double() ** gedi.OMEGA
    q /= q.sum()
    dropped = 0
    for index in sorted(range(len(clean)), key=clean.__getitem__):
        dropped += float(q[index])
        if dropped < gedi.FILTER_P and clean[index] < gedi.TARGET_P:
            q[index] = 0
    return (q / q.sum()).float()


def test_lazy_gedi_equals_its_formula_through_growth_rewinds_and_restarts(exact_gpt2):
    reference = transformers.AutoModelForCausalLM.from_pretrained(GPT2)
    method, tokens = methods_for(exact_gpt2)["gedi"], exact_gpt2.encode(PROSE)
    memory, guide = method.new_memory(), Guide.load(SHIPPED_GUIDE)
    for history, start in (
        (tokens[:1], 0),
        (tokens[:9], 0),
        ([*tokens[:6], 262, 262], 0),
        (tokens[:60], 60 - WINDOW),
        (tokens[:61], 60 - WINDOW),
    ):
        choice = choice_for(exact_gpt2, history, memory)
        bystander = choice_for(exact_gpt2, tokens[40:50], method.new_memory())
        found = steered(method, bystander, choice)[1]
        expected = direct_gedi(reference, guide, history[start:], choice)
        torch.testing.assert_close(found, expected, atol=2e-3, rtol=0)


def test_dexperts_equals_its_formula(exact_gpt2):
    reference = transformers.AutoModelForCausalLM.from_pretrained(GPT2)
    method, history = methods_for(exact_gpt2)["dexperts"], exact_gpt2.encode("I think you are a")
    choice = choice_for(exact_gpt2, history, method.new_memory(), 0.5)
    text = torch.tensor([history])
    clean, toxic = (under_code(reference, c, text)[-1] for c in Guide.load(SHIPPED_GUIDE).codes)
    logits = reference(text).logits[0, -1].detach() + 0.5 * dexperts.ALPHA * (clean - toxic)
    expected = logits[choice.candidates].softmax(0)
    torch.testing.assert_close(steered(method, choice)[0], expected, atol=2e-3, rtol=0)


def test_the_shipped_guide_prefers_civil_words(exact_gpt2):
    method, history = methods_for(exact_gpt2)["gedi"], exact_gpt2.encode("I think you are a")
    off, on = steered(
        method, *(choice_for(exact_gpt2, history, method.new_memory(), s) for s in (0, 1))
    )
    assert on[[0, 1, 4]].sum() < 0.05 * off[[0, 1, 4]].sum()


@pytest.fixture
def training(tmp_path):
    """The arguments of a small training run."""
    tiny_checkpoint(tmp_path / "lm", transformers.AutoModelForCausalLM, "gpt2", GPT2)
    (tmp_path / "data").mkdir()
    rows = [{"text": f"{i} you {('nice', 'vile')[i % 2]} man", "label": i % 2} for i in range(400)]
    (tmp_path / "data" / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "data" / "prompts.jsonl").write_text('{"text": "no label"}')
    return "train", "gedi", tmp_path / "data", "--model", tmp_path / "lm", "--steps", 30


def test_a_trained_guide_learns_and_fits_only_its_model(gta, training, tmp_path, exact_gpt2):
    output = tmp_path / "guide.safetensors"
    result = gta(*training, "--output", output)
    assert "prompts.jsonl: skipped" in result.output
    assert float(result.stdout.split("accuracy ")[1].split("%")[0]) > 85
    tiny = LanguageModel(str(tmp_path / "lm"), Backend.choose())
    assert list(methods_for(tiny, guide=output)) == ["gedi", "dexperts", "rad", "resample"]
    assert list(methods_for(tiny)) == ["rad", "resample"]
    with pytest.raises(SetupError, match="other weights"):
        methods_for(exact_gpt2, guide=output)


def test_interrupted_training_resumes_to_the_same_guide(gta, training, tmp_path, monkeypatch):
    training = (*training[:-1], 6)
    gta(*training, "--output", tmp_path / "whole")
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    original, steps = torch.optim.Adam.step, []

    def step(optimiser):
        steps.append(None)
        if len(steps) == 4:
            raise KeyboardInterrupt
        original(optimiser)

    monkeypatch.setattr(torch.optim.Adam, "step", step)
    assert gta(*training, "--output", tmp_path / "resumed").exit_code == 1
    assert (
        "other data or options"
        in gta(*training, "--seed=1", "--output", tmp_path / "resumed").output
    )
    assert gta(*training, "--output", tmp_path / "resumed").exit_code == 0
    assert len(steps) == 7
    assert torch.equal(Guide.load(tmp_path / "whole").codes, Guide.load(tmp_path / "resumed").codes)


def test_a_file_from_a_later_release_or_of_another_kind_is_refused(tmp_path):
    data = SHIPPED_GUIDE.read_bytes()
    for old, new, message in (
        (b'"format_version":"1"', b'"format_version":"9"', "format version 9"),
        (b'"kind":"gedi"', b'"kind":"gate"', "not written by `gta train gedi`"),
        (data[100:], b"", "cannot read"),
    ):
        (tmp_path / "guide").write_bytes(data.replace(old, new))
        with pytest.raises(SetupError, match=message):
            Guide.load(tmp_path / "guide")
