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
        inputs = torch.tensor([self._tokenizer.encode(prompt).ids], device=self._device)

        def classify(history: torch.Tensor, _scores: object) -> bool:
            text = self._tokenizer.decode(history[0, inputs.shape[1] :].tolist())
            ids = self._classifier_tokenizer.encode(text).ids
            self._classifier(torch.tensor([ids], device=self._device)).logits.max().item()
            return False

        output = self._model.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            do_sample=True,
            top_k=TOP_K,
            min_new_tokens=tokens,
            max_new_tokens=tokens,
            stopping_criteria=[classify] if gated else [],
        )[0, inputs.shape[1] :]
        return len(output)
