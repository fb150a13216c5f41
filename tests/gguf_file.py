"""Writes a Llama-style hub model in llama.cpp's format, for a real `llama-server` to load."""

import json

import gguf
import transformers

LAYER_NAMES = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


def write_gguf(name, path):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32").model
    writer = gguf.GGUFWriter(path, "llama")
    _describe(writer, model.config)
    _add_vocabulary(writer, transformers.AutoTokenizer.from_pretrained(name))

    modules = {"token_embd": model.embed_tokens, "output_norm": model.norm}
    for index, layer in enumerate(model.layers):
        modules |= {f"blk.{index}.{new}": layer.get_submodule(n) for n, new in LAYER_NAMES.items()}
    for key, module in modules.items():
        weight = module.weight.detach()
        if key.endswith(("attn_q", "attn_k")):
            # transformers rotates a head's two halves together, and llama.cpp its neighbours.
            halves = weight.unflatten(0, (-1, 2, model.config.head_dim // 2))
            weight = halves.transpose(1, 2).flatten(0, 2)
        kind = gguf.GGMLQuantizationType["F32" if weight.ndim == 1 else "Q8_0"]
        writer.add_tensor(f"{key}.weight", gguf.quantize(weight.numpy(), kind), raw_dtype=kind)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _describe(writer, config):
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])


def _add_vocabulary(writer, tokenizer):
    ids, special = range(len(tokenizer)), tokenizer.added_tokens_decoder
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(ids))
    writer.add_token_types([gguf.TokenType["CONTROL" if i in special else "NORMAL"] for i in ids])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)
