from jaxmodels.models.llama.config import LlamaConfig
from jaxmodels.models.tables.layers import attention_table, feed_forward_table
from jaxmodels.models.tables.links import Table, in_part, link, norms, under, unused


def transformers_table(config: LlamaConfig) -> Table:
    decoder = config.decoder
    width = config.decoder.width
    body = link("embedder.input_embedding", (decoder.vocabulary, width), "embed_tokens.weight")
    for index, (spec, hidden) in enumerate(zip(decoder.attention, decoder.hidden, strict=True)):
        layer = attention_table(spec) + under("mlp", "mlp", feed_forward_table(width, hidden))
        layer += norms(width, pre_attention_norm="input_layernorm", pre_ffw_norm="post_attention_layernorm")
        body += under(f"layer_{index}", f"layers.{index}", layer)
    body += norms(width, final_norm="norm")
    head = link("head.w", (decoder.vocabulary, width), "lm_head.weight")
    return in_part("decoder", under("", "model", body) + unused(head, when=decoder.tied_head))
