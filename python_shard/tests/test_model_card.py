"""The `README.md` that `shardline quantize` writes."""

import pytest
from huggingface_hub import ModelCard

from shardline.quantize.model_card import compose

STATE = {
    "inputs": {"method": "awq", "bits": 4, "group size": 64, "symmetry": False, "act-order": False}
    | {"sample count": 8, "sample length": 32, "calibration text": "a digest"},
    "layers": {"q": {"error": 0.01}, "k": {"error": 0.03, "fallback": "it saw no token"}},
    "perplexity": {"tokens": 1000, "text": "held out from the file", "before": 10, "after": 11},
}


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_the_hubs_parser_finds_the_licence_and_the_text_says_what_was_done(tmp_path, line_end):
    (original := tmp_path / "README.md").write_bytes(
        "---\nlicense: mit\n---\n# Grüße\n".replace("\n", line_end).encode()
    )
    card = ModelCard(compose("org/name", STATE, original).decode())
    assert card.data.license == "mit" and card.text.strip().endswith("# Grüße")
    for fact in ("`org/name`", "AWQ, 4 bits, groups of 64, asymmetric", "1 of them fell back", "11.00 after"):
        assert fact in card.text
    assert compose("name", STATE, None).startswith(b"# `name`, quantized")
