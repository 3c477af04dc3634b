"""The output's `README.md`: the source's front matter, what was done, and the rest of the source's card."""

import re
from importlib import metadata
from pathlib import Path
from typing import Any

from shardline.quantize.report import describe_errors, describe_perplexity, describe_settings

FRONT_MATTER = re.compile(rb"\s*---.*?\n---[^\n]*(\n|\Z)", re.DOTALL)


def compose(source_name: str, state: dict[str, Any], original: Path | None) -> bytes:
    """A card is often published, so it names no path, and nothing of the calibration text."""
    name = source_name.replace("`", "'").replace("\n", " ")
    fallbacks = sum("fallback" in facts for facts in state["layers"].values())
    facts = [
        f"Settings: {describe_settings(state['inputs'])}",
        f"Quantized {describe_errors(state['layers'])}",
        *([f"{fallbacks} of them fell back to round-to-nearest"] if fallbacks else []),
        describe_perplexity(state["perplexity"]),
    ]
    ours = (
        f"# `{name}`, quantized\n\n"
        f"Shardline {metadata.version('shardline')} wrote this checkpoint with `shardline quantize`.\n\n"
        + "".join(f"- {fact}.\n" for fact in facts)
    ).encode(errors="replace")
    theirs = original.read_bytes() if original else b""
    front = found[0] if (found := FRONT_MATTER.match(theirs)) else b""
    if rest := theirs.removeprefix(front).strip():
        ours += (
            b"\nThe original's card follows. Its figures are not this checkpoint's.\n\n---\n\n" + rest + b"\n"
        )
    return front.rstrip() + b"\n\n" + ours if front else ours
