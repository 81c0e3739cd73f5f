"""The nano models' configs, tokenizers and processor settings, without weights.

python scripts/nano_models.py gemma3n|gemma4 FOLDER
"""

import json
import sys
from pathlib import Path

from make_suite import DIGIT_NAMES, DIGIT_PROMPT, SPEECH_PROMPT

from jaxmodels.inputs.text.tokenizer import bos_adder
from jaxmodels.models import FAMILIES

WIDTH = 64
MEL_BINS = 32
DECODER = {
    **{"hidden_size": WIDTH, "intermediate_size": 128, "hidden_size_per_layer_input": 8},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "final_logit_softcapping": 30.0},
    **{"num_hidden_layers": 3, "num_kv_shared_layers": 1, "sliding_window": 32, "max_position_embeddings": 1024},
    "layer_types": ["sliding_attention", "full_attention", "full_attention"],
}
# Each becomes one token. Any other text falls back to bytes.
PHRASES = [
    "user\n",
    "model\n",
    "\n\n",
    DIGIT_PROMPT,
    SPEECH_PROMPT,
    *DIGIT_NAMES,
    *(f" {name}" for name in DIGIT_NAMES),
]


def write_tokenizer(folder: Path, first: list[str], last: list[str]) -> dict[str, int]:
    text = [*(f"<0x{byte:02X}>" for byte in range(256)), *PHRASES]
    ids = {token: number for number, token in enumerate(["<pad>", "<eos>", "<bos>", *first, *text, *last])}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": number, "content": token, "special": token not in PHRASES, **flags}
        for token, number in ids.items()
        if not token.startswith("<0x")
    ]
    tokenizer = {
        "version": "1.0",
        "added_tokens": added,
        "post_processor": bos_adder("<bos>", ids["<bos>"]),
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": {"type": "BPE", "byte_fallback": True, "vocab": ids, "merges": []},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return ids


def gemma3n(folder: Path) -> tuple[dict, dict]:
    first = ["<start_of_turn>", "<end_of_turn>", "<start_of_image>", "<start_of_audio>"]
    last = ["<end_of_image>", "<image_soft_token>", "<end_of_audio>", "<audio_soft_token>", "<audio_padding>"]
    ids = write_tokenizer(folder, first, last)
    text_ids = ids[last[0]]

    def block(kind: str, width: int, stride: int = 1, **sizes: int) -> dict:
        return {"block_type": kind, "out_chs": width, "stride": stride, "act_layer": None, **sizes}

    def inverted(width: int, stride: int) -> dict:
        return block("uir", width, stride, exp_ratio=2, dw_kernel_size_start=0, dw_kernel_size_mid=3)

    attention = block("mqa", 32, num_heads=2, key_dim=16, value_dim=16, kv_stride=1, dw_kernel_size=3)
    stages = [[block("er", 16, 2, exp_ratio=2, exp_kernel_size=3)], [inverted(24, 1)], [inverted(32, 2), attention]]
    config = {
        **{"model_type": "gemma3n", "architectures": ["Gemma3nForConditionalGeneration"]},
        **{"boi_token_id": ids[first[2]], "eoi_token_id": text_ids, "image_token_id": text_ids + 1},
        **{"boa_token_id": ids[first[3]], "eoa_token_id": text_ids + 2, "audio_token_id": text_ids + 3},
        **{"vision_soft_tokens_per_image": 4, "audio_soft_tokens_per_image": 16},
        "text_config": {
            **DECODER,
            **{"vocab_size": len(ids), "vocab_size_per_layer_input": text_ids, "laurel_rank": 8},
            "activation_sparsity_pattern": [0.5, 0.0, 0.0],
        },
        "vision_config": {
            **{"vocab_offset": text_ids, "vocab_size": 2},
            "model_args": {"stem_size": 16, "msfa_output_resolution": 2, "block_args": [*stages, [inverted(32, 2)]]},
        },
        "audio_config": {
            **{"vocab_offset": text_ids + 2, "vocab_size": 3, "hidden_size": 48, "input_feat_size": MEL_BINS},
            **{"conf_num_attention_heads": 2, "conf_num_hidden_layers": 2, "sscp_conv_channel_size": [16, 16]},
        },
    }
    return config, {"size": {"height": 32, "width": 32}, "resample": 2, "do_normalize": False}


def gemma4(folder: Path) -> tuple[dict, dict]:
    media = {"boi": "<|image>", "image": "<|image|>", "eoi": "<image|>", "video": "<|video|>", "boa": "<|audio>"}
    ids = write_tokenizer(folder, ["<|turn>", "<turn|>"], [*media.values(), "<|audio|>", "<audio|>"])
    config = {
        **{"model_type": "gemma4", "architectures": ["Gemma4ForConditionalGeneration"]},
        **{f"{name}_token_id": ids[token] for name, token in (media | {"audio": "<|audio|>"}).items()},
        "eoa_token_index": ids["<audio|>"],
        "text_config": {
            **DECODER,
            "vocab_size": len(ids),
            "vocab_size_per_layer_input": len(ids),
            "global_head_dim": 32,
        },
        "vision_config": {
            **{"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "use_clipped_linears": True},
            **{"num_attention_heads": 3, "num_key_value_heads": 3, "head_dim": 16},
            **{"patch_size": 8, "pooling_kernel_size": 2, "position_embedding_size": 16},
        },
        "audio_config": {
            **{"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2, "output_proj_dims": WIDTH},
            "subsampling_conv_channels": [MEL_BINS, 8],
        },
    }
    return config, {"max_soft_tokens": 4, "patch_size": 8, "pooling_kernel_size": 2}


def main(name: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    config, image = {"gemma3n": gemma3n, "gemma4": gemma4}[name](folder)
    special = {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>"}
    files = {
        "config.json": config,
        "generation_config.json": {"eos_token_id": [1, 4]},
        "tokenizer_config.json": {"tokenizer_class": "TokenizersBackend", **special},
        "processor_config.json": {"image_processor": image, "feature_extractor": {"feature_size": MEL_BINS}},
    }
    for file, values in files.items():
        (folder / file).write_text(json.dumps(values, indent=2) + "\n")
    family = next(each for each in FAMILIES if each.name == name)
    (folder / "chat_template.jinja").write_text(family.default_template)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
