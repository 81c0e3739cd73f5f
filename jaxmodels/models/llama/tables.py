"""Llama's weight table."""

from jaxmodels.models.llama.config import LlamaConfig
from jaxmodels.models.tables.layers import attention_table, feed_forward_table
from jaxmodels.models.tables.links import WeightTable, in_part, link, norms, under, unused


def transformers_table(config: LlamaConfig) -> WeightTable:
    decoder = config.decoder
    hidden_size = config.decoder.hidden_size
    body = link("embedder.input_embedding", (decoder.vocab_size, hidden_size), "embed_tokens.weight")
    for index, (spec, intermediate_size) in enumerate(zip(decoder.attention, decoder.intermediate_size, strict=True)):
        layer = attention_table(spec) + under("mlp", "mlp", feed_forward_table(hidden_size, intermediate_size))
        layer += norms(hidden_size, pre_attention_norm="input_layernorm", pre_ffw_norm="post_attention_layernorm")
        body += under(f"layer_{index}", f"layers.{index}", layer)
    body += norms(hidden_size, final_norm="norm")
    head = link("head.w", (decoder.vocab_size, hidden_size), "lm_head.weight")
    return in_part("decoder", under("", "model", body) + unused(head, when=decoder.tied_head))
