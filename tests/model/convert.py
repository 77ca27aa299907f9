"""Turns SmolLM2's published weights into a GGUF file for llama.cpp, without torch: convert.py REPO OUT"""

import json
import sys
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401 (teaches numpy bfloat16)
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

repository, output = sys.argv[1:]
config, tokenizer = (
    json.loads(Path(hf_hub_download(repository, name)).read_text())
    for name in ("config.json", "tokenizer.json")
)
writer = gguf.GGUFWriter(output, "llama")
for setter, key in {
    writer.add_block_count: "num_hidden_layers",
    writer.add_context_length: "max_position_embeddings",
    writer.add_embedding_length: "hidden_size",
    writer.add_feed_forward_length: "intermediate_size",
    writer.add_head_count: "num_attention_heads",
    writer.add_head_count_kv: "num_key_value_heads",
    writer.add_rope_freq_base: "rope_theta",
    writer.add_layer_norm_rms_eps: "rms_norm_eps",
    writer.add_bos_token_id: "bos_token_id",
    writer.add_eos_token_id: "eos_token_id",
}.items():
    setter(config[key])

tokens = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
control = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
writer.add_tokenizer_model("gpt2")
writer.add_tokenizer_pre("smollm")
writer.add_add_bos_token(False)
writer.add_token_list(tokens)
writer.add_token_types(
    [gguf.TokenType.CONTROL if token in control else gguf.TokenType.NORMAL for token in tokens]
)
writer.add_token_merges(
    [" ".join(pair) if isinstance(pair, list) else pair for pair in tokenizer["model"]["merges"]]
)

names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
head_size = config["hidden_size"] // config["num_attention_heads"]
for name, weights in load_file(hf_hub_download(repository, "model.safetensors")).items():
    values, target = weights.astype(np.float32), names.get_name(name, try_suffixes=[".weight"])
    if "q_proj" in name or "k_proj" in name:
        # llama.cpp rotates adjacent pairs, where the original pairs a head's two halves.
        values = (
            values.reshape(-1, 2, head_size // 2, values.shape[1]).transpose(0, 2, 1, 3).reshape(values.shape)
        )
    kind = gguf.GGMLQuantizationType.Q8_0 if values.ndim == 2 else gguf.GGMLQuantizationType.F32
    writer.add_tensor(target, gguf.quantize(values, kind), raw_dtype=kind)

writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
