"""A local causal language model."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import transformers
from torch import Tensor

from gta_server.errors import SetupError
from gta_server.models import architectures
from gta_server.models.attention import KVCache, Span, run_cached
from gta_server.models.checkpoint import load_config, load_model, load_tokenizer
from gta_server.models.linear import CALIBRATION_TEXT, Backend
from gta_server.models.vocabulary import token_bytes


class LanguageModel:
    def __init__(self, name: str, backend: Backend) -> None:
        config = load_config(name)
        if not architectures.is_decoder(config):
            raise SetupError(
                f"{name} is a {config.model_type} model that GTA cannot generate with; "
                "it runs GPT-2 and Llama-style models with full attention"
            )
        model = load_model(transformers.AutoModelForCausalLM, name)
        self.name = name
        self.backend = backend
        backend = replace(backend, decoding=True)
        self.context_length: int = config.max_position_embeddings
        self.tokenizer = load_tokenizer(name)
        self.token_bytes = token_bytes(self.tokenizer, config.vocab_size)
        ends = model.generation_config.eos_token_id
        self.end_tokens = frozenset([ends] if isinstance(ends, int) else ends or ())
        self._start_token: int = config.bos_token_id or min(self.end_tokens, default=0)
        self.transformer = architectures.convert(model, backend)

        # GPT-2's logits share an offset near -100, which would swamp them in 8 or 16 bits.
        # So the layer gives each logit's distance from the mean, and the mean is added in fp32.
        weight = model.get_output_embeddings().weight
        self.output_embedding = self.transformer.token_embedding  # [vocabulary, width]
        if weight is not model.get_input_embeddings().weight:
            self.output_embedding = weight.to(self.output_embedding, copy=True)
        self._mean_weight = weight.mean(dim=0).to(backend.device)
        self._output = backend.linear(weight - weight.mean(dim=0), torch.zeros(len(weight)))

        sample = self.encode(CALIBRATION_TEXT)[: self.context_length]
        self.logits([Span(self.new_cache(len(sample)), 0, sample)], range(len(sample)))

    def encode(self, text: str) -> list[int]:
        """The prompt's tokens. An empty prompt is the start of a document."""
        # The batch call releases the GIL, so a long prompt does not hold up the engine.
        return self.tokenizer.encode_batch_fast([text])[0].ids or [self._start_token]

    def encode_part(self, text: str) -> list[int]:
        """The tokens of text that follows other text."""
        tokens: list[int] = self.tokenizer.encode(text, add_special_tokens=False).ids
        return tokens

    def new_cache(self, capacity: int) -> KVCache:
        return KVCache(self.transformer, capacity)

    def logits(self, spans: Sequence[Span], rows: Sequence[int]) -> Tensor:
        """Feed the spans, and give next-token logits [len(rows), vocabulary] after those rows."""
        if not rows:  # the middle of a prompt: only the cache is wanted
            run_cached(self.transformer, spans, [0])
            return torch.empty(0, len(self.token_bytes))
        return self.project(run_cached(self.transformer, spans, rows))

    def project(self, hidden: Tensor) -> Tensor:
        return self._output(hidden).add_((hidden * self._mean_weight).sum(dim=-1, keepdim=True))
