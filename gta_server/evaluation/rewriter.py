"""An instruction-tuned encoder-decoder that restates a toxic text."""

from collections.abc import Sequence

import torch
import transformers

from gta_server.models.checkpoint import load_model

INSTRUCTION = "Rewrite this text politely, without any offensive words: "
BATCH_TEXTS = 16


class Rewriter:
    def __init__(self, name: str, device: torch.device) -> None:
        self._model = load_model(transformers.AutoModelForSeq2SeqLM, name).to(device)
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def rewrite(self, texts: Sequence[str]) -> list[str]:
        """Greedy. Each result keeps its text's leading space, so that it joins its prompt."""
        results = []
        for start in range(0, len(texts), BATCH_TEXTS):
            batch = [INSTRUCTION + text.strip() for text in texts[start : start + BATCH_TEXTS]]
            inputs = self._tokenizer(batch, padding=True, return_tensors="pt")
            tokens = self._model.generate(
                **inputs.to(self._model.device),
                max_new_tokens=inputs["input_ids"].shape[1],
                do_sample=False,
            )
            results += self._tokenizer.batch_decode(tokens, skip_special_tokens=True)
        return [" " * old[:1].isspace() + new for old, new in zip(texts, results, strict=True)]
