"""llama.cpp through `llama_decode`, set up as its server would be for 16 streams."""

import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gguf
import llama_cpp as llama
import ml_dtypes  # noqa: F401 (teaches numpy bfloat16)
import numpy as np
from safetensors.numpy import load_file
from worker import logprobs, serve

SEQUENCES, BATCH = 16, 2048
TYPES = {8: llama.LLAMA_FTYPE_MOSTLY_Q8_0, 4: llama.LLAMA_FTYPE_MOSTLY_Q4_0}


def write_gguf(model: Path, path: Path) -> None:
    """A Llama without its tokenizer, since prompts come as ids."""
    config, writer = json.loads((model / "config.json").read_text()), gguf.GGUFWriter(path, "llama")
    heads, layers = config["num_attention_heads"], config["num_hidden_layers"]
    head_dim = config["hidden_size"] // heads
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("no_vocab")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for name, tensor in (each for file in model.glob("*.safetensors") for each in load_file(file).items()):
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # It rotates neighbours, where transformers rotates halves.
            tensor = (
                tensor.reshape(-1, 2, head_dim // 2, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
            )
        own = names.get_name(name, try_suffixes=[".weight"])
        if tensor.ndim == 1:
            writer.add_tensor(own, tensor.astype(np.float32))
        else:
            writer.add_tensor(own, tensor.view(np.uint8), raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def converted_to(bits: int, model: Path, folder: Path) -> Path:
    path, draft = folder / f"{bits}.gguf", folder / f"{bits}.draft"
    if path.exists():
        return path
    if bits == 16:
        write_gguf(model, draft)
    else:
        settings = llama.llama_model_quantize_default_params()
        settings.ftype = TYPES[bits]
        assert llama.llama_model_quantize(bytes(converted_to(16, model, folder)), bytes(draft), settings) == 0
    return draft.replace(path)


class LlamaCpp:
    def __init__(self, model: Path, bits: int, converted: Path, threads: int) -> None:
        llama.llama_backend_init()
        path = converted_to(bits, model, converted)
        self._model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
        settings = llama.llama_context_default_params()
        settings.n_ctx, settings.n_batch, settings.n_seq_max = SEQUENCES * 1280, BATCH, SEQUENCES
        settings.n_threads = settings.n_threads_batch = threads
        settings.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_ENABLED
        self._context, self._batch = (
            llama.llama_init_from_model(self._model, settings),
            llama.llama_batch_init(BATCH, 0, 1),
        )
        self._vocabulary = json.loads((model / "config.json").read_text())["vocab_size"]

    def weight_bytes(self) -> int:
        return int(llama.llama_model_size(self._model))

    def complete(self, prompts: list[list[int]], tokens: int) -> tuple[float, list[list[float]]]:
        llama.llama_memory_clear(llama.llama_get_memory(self._context), False)
        start, arrivals = time.perf_counter(), list[float]()
        rows = [
            (own, at, token, at == len(ids) - 1)
            for own, ids in enumerate(prompts)
            for at, token in enumerate(ids)
        ]
        while len(arrivals) < tokens:
            chosen = [int(logits.argmax()) for logits in self._decode(rows)]
            rows = [(own, len(prompts[own]) + len(arrivals), token, True) for own, token in enumerate(chosen)]
            arrivals.append(time.perf_counter())
        return start, [arrivals] * len(prompts)

    def score(self, ids: list[int]) -> list[float]:
        llama.llama_memory_clear(llama.llama_get_memory(self._context), False)
        return logprobs(np.stack(self._decode([(0, at, token, True) for at, token in enumerate(ids)])), ids)

    def _decode(self, rows: Sequence[tuple[int, int, int, bool]]) -> list[Any]:
        """A row is a sequence, a position, a token, and whether its logits are wanted."""
        batch, found = self._batch, []
        for some in (rows[first : first + BATCH] for first in range(0, len(rows), BATCH)):
            batch.n_tokens = len(some)
            for row, (sequence, position, token, wanted) in enumerate(some):
                batch.seq_id[row][0], batch.n_seq_id[row] = sequence, 1
                batch.pos[row], batch.token[row], batch.logits[row] = position, token, wanted
            assert llama.llama_decode(self._context, batch) == 0
            pointers = (
                llama.llama_get_logits_ith(self._context, row) for row, each in enumerate(some) if each[3]
            )
            found += [np.ctypeslib.as_array(pointer, (self._vocabulary,)) for pointer in pointers]
        return found


serve(LlamaCpp)
