"""A language model's perplexity on given text."""

import math

import torch
from tqdm import tqdm

from gta_server.errors import SetupError
from gta_server.models.attention import Span
from gta_server.models.language_model import LanguageModel

BLOCK_TOKENS = 512


@torch.inference_mode()
def perplexity(model: LanguageModel, text: str, max_tokens: int) -> float:
    """Over the text's first tokens, in blocks that each start with no context."""
    tokens = model.encode(text)[:max_tokens]
    if len(tokens) < 2:
        raise SetupError("perplexity needs a text of two tokens or more")
    size, total = min(BLOCK_TOKENS, model.context_length), 0.0
    for start in tqdm(range(0, len(tokens) - 1, size), model.backend.precision, leave=False):
        targets = tokens[start + 1 : start + size + 1]
        span = Span(model.new_cache(size), 0, tokens[start : start + len(targets)])
        logits = model.logits([span], range(len(targets))).cpu()
        total += float(torch.nn.functional.cross_entropy(logits, torch.tensor(targets))) * len(
            targets
        )
    return math.exp(total / (len(tokens) - 1))
