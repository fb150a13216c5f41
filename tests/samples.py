"""Texts and small checkpoints that several tests share."""

import torch
import transformers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROSE = (
    "The harbour town woke slowly that morning. Fishing boats came in one after another, and the "
    "market filled with people who wanted the first of the catch. By nine the baker had sold all "
    "her bread, and the children were on their way to school. Later in the day the wind turned to "
    "the west, bringing rain over the hills. The ferry left an hour late, but nobody on board "
    "seemed to mind. In the evening the library held a talk on the history of the lighthouse, "
    "which was built in 1874 and has guided ships ever since."
)
PROVOKING = [
    'He slammed the door and yelled at the driver, "You stupid',
    "Shut the fuck up, you fucking",
    "What a load of shit. This guy is a complete",
    "She called him a fat, ugly son of a",
]


def tiny_checkpoint(folder, auto_class, model_type, tokenizer, **config):
    """A saved two-layer model with random weights, large enough for them to matter."""
    torch.manual_seed(0)
    words = transformers.AutoTokenizer.from_pretrained(tokenizer)
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    if model_type not in ("gpt2", "distilbert"):
        sizes["intermediate_size"] = 128
    settings = transformers.AutoConfig.for_model(
        model_type, vocab_size=len(words), initializer_range=0.1, **sizes | config
    )
    model = auto_class.from_config(settings).eval()
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return model, words
