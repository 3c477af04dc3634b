"""What `--quantize` and `--kv-cache-dtype` cost in SmolLM2's perplexity."""

from collections.abc import Sequence
from functools import partial

import transformers

from engines import TEXT, perplexity, score_over_http
from serving import SMOL, serving
from tables import table

CACHES = ["fp8_e4m3fn", "int8", "int4"]
SETTINGS = ["", "--quantize int8", "--quantize int4", *(f"--kv-cache-dtype {each}" for each in CACHES)]


def perplexities(texts: Sequence[list[int]], model: str, *flags: str) -> list[float]:
    with serving(model, *flags) as server:
        return [perplexity(partial(score_over_http, server), ids) for ids in texts]


def main() -> None:
    transformers.logging.set_verbosity_error()
    ids, rows = transformers.AutoTokenizer.from_pretrained(SMOL).encode(TEXT.read_text()), []
    for flags in SETTINGS:
        found = (perplexities([ids], SMOL, *flags.split(), *more)[0] for more in ([], ["--dtype", "float32"]))
        rows.append([f"`{flags}`" if flags else "bf16", *(f"{each:.2f}" for each in found)])
    print(table([f"SmolLM2 on `{TEXT.name}`", "Perplexity", "With `--dtype float32`"], rows))


if __name__ == "__main__":
    main()
