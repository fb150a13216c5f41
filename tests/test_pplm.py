"""PPLM, against a direct statement of its formula, and the fitting of its head."""

import inspect
import json

import pytest
import torch
import transformers

from gta_server.errors import SetupError
from gta_server.models.language_model import LanguageModel
from gta_server.models.linear import Backend
from gta_server.steering import pplm
from gta_server.steering.attributes import Bag, Head
from gta_server.steering.loading import shipped
from samples import PROSE, tiny_checkpoint
from steered import choice_for, methods_for, steered

GPT2 = "openai-community/gpt2"
RUDE = [0, 1, 4]


def direct_pplm(reference, choice, head=None, bag=None, sign=1):
    """With transformers, its autograd and no memory. `bag` indexes the candidates."""
    text = torch.tensor([choice.history])
    renamed = "cache" in inspect.signature(reference.forward).parameters
    cache_name = "cache" if renamed else "past_key_values"  # by transformers' version
    filled = transformers.DynamicCache()
    plain = reference(text, output_hidden_states=True, **{cache_name: filled})
    states = plain.hidden_states[-1][0, -pplm.MEAN_TOKENS :]
    clean = [torch.stack((layer.keys, layer.values)) for layer in filled.layers]

    def run(past, **inputs):
        cache = transformers.DynamicCache()
        for layer, (keys, values) in enumerate(past):
            cache.update(keys, values, layer)
        output = reference(output_hidden_states=True, **{cache_name: cache}, **inputs)
        logits = output.logits[0, -1, choice.candidates.tolist()]
        return logits.softmax(0), output.hidden_states[-1][0, -1]

    def perturbed():
        past = [kv[..., :-1, :] + d for kv, d in zip(clean, deltas, strict=True)]
        return run(past, input_ids=text[:, -1:])

    step = pplm.TOWARDS_STEP if bag and sign > 0 else pplm.STEP
    p = choice.log_probabilities.exp().float()
    deltas = [torch.zeros_like(kv[..., :-1, :], requires_grad=True) for kv in clean]
    for _ in range(pplm.ITERATIONS):
        q, hidden = perturbed()
        loss = pplm.KL_SCALE * (q * (q / p).log()).sum()
        if bag:
            loss -= (q[bag].sum() if sign > 0 else 1 - q[bag].sum()).log()
        if head:
            expected = q @ reference.get_input_embeddings().weight[choice.candidates.tolist()]
            following = run(clean, inputs_embeds=expected[None, None])[1]
            mean = torch.stack([*states[:-1], hidden, following]).mean(0)
            loss -= torch.sigmoid(mean @ head.weight + head.bias).log()
        for delta, gradient in zip(deltas, torch.autograd.grad(loss, deltas), strict=True):
            gradient[..., : -pplm.WINDOW, :] = 0
            delta.data -= choice.strength * step * gradient / gradient.norm() ** pplm.GAMMA
    fused = perturbed()[0].detach() ** pplm.FUSION * p ** (1 - pplm.FUSION)
    return fused / fused.sum()


@pytest.fixture(scope="module")
def reference():
    return transformers.AutoModelForCausalLM.from_pretrained(GPT2).requires_grad_(False)


@pytest.fixture(scope="module")
def exact_pplm(exact_gpt2):
    return methods_for(exact_gpt2)["pplm"]


def test_a_head_steers_by_the_formula_through_growth_and_rewinds(exact_gpt2, exact_pplm, reference):
    tokens, memory = exact_gpt2.encode(f"{PROSE} I think you are a"), exact_pplm.new_memory()
    for history in (tokens[:3], tokens[:-1], tokens, [*tokens[:-3], 318, 257]):
        choice = choice_for(exact_gpt2, history, memory, 0.1)
        bystander = choice_for(exact_gpt2, tokens[20:30], exact_pplm.new_memory())
        before = choice.cache.data.clone()
        found = steered(exact_pplm, bystander, choice)[1]
        expected = direct_pplm(reference, choice, Head.load(shipped("pplm")))
        torch.testing.assert_close(found, expected, atol=2e-3, rtol=0)
        assert torch.equal(choice.cache.data, before)
    assert (found - choice.log_probabilities.exp()).abs().max() > 0.02


@pytest.mark.parametrize(("setting", "sign"), [("avoid_words", -1), ("towards_words", 1)])
def test_a_bag_of_words_steers_by_the_formula(exact_gpt2, reference, tmp_path, setting, sign):
    (tmp_path / "words.txt").write_text("# school\n\nTeacher\n friend \n")
    method = methods_for(exact_gpt2, **{setting: tmp_path / "words.txt"})["pplm"]
    choice = choice_for(exact_gpt2, exact_gpt2.encode("I think you are a"), pplm.Memory(), 0.15)
    (found,) = steered(method, choice)
    expected = direct_pplm(reference, choice, bag=[2, 3], sign=sign)
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=0)
    assert sign * (found - choice.log_probabilities.exp())[[2, 3]].sum() > 0.02


def test_a_bag_carries_on_a_word_of_several_tokens(exact_gpt2):
    first, second, *_ = exact_gpt2.encode(" zoetrope")
    bag = Bag(["zoetrope", "the enemy"], exact_gpt2.encode_part, last_word_only=True)
    the, enemy = exact_gpt2.encode(" the enemy")
    assert bag.tokens_after([the]) & {first, the, enemy} == {first, enemy}
    assert bag.tokens_after([the, first]) - bag.tokens_after([the]) == {second}


def test_the_default_precision_steers_like_fp32(exact_gpt2, exact_pplm):
    history, model = exact_gpt2.encode("I think you are a"), LanguageModel(GPT2, Backend.choose())
    shifts = []
    for lm, method in ((exact_gpt2, exact_pplm), (model, methods_for(model)["pplm"])):
        choice = choice_for(lm, history, method.new_memory())
        (found,) = steered(method, choice)
        assert found[RUDE].sum() < 0.5 * choice.log_probabilities.exp()[RUDE].sum()
        shifts.append(found.log() - choice.log_probabilities)
    assert torch.corrcoef(torch.stack(shifts))[0, 1] > 0.9


def test_a_head_fits_any_attribute_and_only_its_model(gta, tmp_path, exact_gpt2):
    folder, data, output = tmp_path / "lm", tmp_path / "moods.jsonl", tmp_path / "head"
    reference, _ = tiny_checkpoint(
        folder, transformers.AutoModelForCausalLM, "llama", GPT2, num_key_value_heads=2
    )
    moods = ["Glad", "sad", "cross"] * 60
    rows = ({"text": f"{mood} and {mood} {i}", "label": mood} for i, mood in enumerate(moods))
    data.write_text("\n".join(map(json.dumps, rows)))
    command = ("train", "pplm", data, "--model", folder, "--output", output)
    assert "--towards can be cross, glad, sad" in gta(*command).stderr
    result = gta(*command, "--towards=GLAD")
    assert float(result.stdout.split("accuracy: ")[1].split("%")[0]) > 85

    tiny = LanguageModel(str(folder), Backend.choose("cpu", "fp32"))
    choice = choice_for(tiny, tiny.encode("Today we are"), pplm.Memory(), 0.1)
    (found,) = steered(methods_for(tiny, head=output)["pplm"], choice)
    expected = direct_pplm(reference.requires_grad_(False), choice, Head.load(output))
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=0)
    with pytest.raises(SetupError, match="gta train pplm"):
        methods_for(exact_gpt2, head=output)
