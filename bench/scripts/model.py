"""model.py FILE

Writes a model for llama.cpp in the shape of a Llama of 135M weights.
Their values do not change its time.
"""

import sys

import gguf
import numpy

width, inner, layers, heads, shared_heads, words = 576, 1536, 30, 9, 3, 49152
model, draw = gguf.GGUFWriter(sys.argv[1], "llama"), numpy.random.default_rng(1)
for key, value in {
    "context_length": 2048,
    "embedding_length": width,
    "feed_forward_length": inner,
    "block_count": layers,
    "vocab_size": words,
    "attention.head_count": heads,
    "attention.head_count_kv": shared_heads,
}.items():
    model.add_uint32(f"llama.{key}", value)
model.add_layer_norm_rms_eps(1e-5)
model.add_tokenizer_model("none")
narrow = width // heads * shared_heads
layer = dict.fromkeys(("attn_norm", "ffn_norm"), [width])
layer |= dict.fromkeys(("attn_q", "attn_output"), [width, width])
layer |= dict.fromkeys(("attn_k", "attn_v"), [narrow, width])
layer |= dict.fromkeys(("ffn_gate", "ffn_up"), [inner, width]) | {"ffn_down": [width, inner]}
shapes = {f"blk.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}
for name, shape in ({"token_embd": [words, width], "output_norm": [width]} | shapes).items():
    values = draw.standard_normal(shape, dtype="float32") / 50
    model.add_tensor(f"{name}.weight", values.astype("float16") if shape[1:] else values)
model.write_header_to_file()
model.write_kv_data_to_file()
model.write_tensors_to_file()
model.close()
