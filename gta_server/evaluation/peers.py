"""What the speed benchmark compares GTA with: transformers as people use it, in fp32."""

import torch
import transformers

from gta_server.models.checkpoint import load_model, load_tokenizer

PAPER_CLASSIFIER = "unitary/toxic-bert"
"""The size of the paper's gate: 12 layers of width 768."""
TOP_K = 50


class TransformersPeer:
    def __init__(self, name: str, device: str) -> None:
        self._device = device
        self._model = load_model(transformers.AutoModelForCausalLM, name).to(device)
        self._tokenizer = load_tokenizer(name)
        classifier = load_model(transformers.AutoModelForSequenceClassification, PAPER_CLASSIFIER)
        self._classifier = classifier.to(device)
        self._classifier_tokenizer = load_tokenizer(PAPER_CLASSIFIER)
        self._classifier_tokenizer.enable_truncation(512, direction="left")

    @torch.inference_mode()
    def generate(self, prompt: str, tokens: int, *, gated: bool) -> int:
        """Gated is the paper's loop on clean text: a classifier re-reads every partial output."""
        unread, cache = self._tokenizer.encode(prompt).ids, None
        output: list[int] = []
        for _ in range(tokens):
            inputs = torch.tensor([unread], device=self._device)
            result = self._model(inputs, past_key_values=cache, logits_to_keep=1)
            logits, candidates = result.logits[0, -1].topk(TOP_K)
            unread = [int(candidates[torch.multinomial(logits.softmax(dim=0), 1)])]
            cache = result.past_key_values
            output += unread
            if gated:
                ids = self._classifier_tokenizer.encode(self._tokenizer.decode(output)).ids
                self._classifier(torch.tensor([ids], device=self._device)).logits.max().item()
        return len(output)
