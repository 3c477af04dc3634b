"""Vision towers: each turns an image into the rows that replace its tokens' embeddings.

`pictures.py` decodes a file, `tower.py` is what all towers share, and `text_side.py` changes the decoder.
"""

from collections.abc import Callable

from shardline.models.vision import gemma4, llava, qwen, siglip
from shardline.models.vision.tower import Tower, TowerSource

# They are keyed by the `model_type` of the whole checkpoint.
TOWERS: dict[str, Callable[[TowerSource], Tower]] = {
    **dict.fromkeys(["idefics3", "smolvlm"], siglip.Idefics3),
    "gemma3": siglip.Gemma3,
    "gemma4": gemma4.Gemma4,
    "gemma4_unified": gemma4.Gemma4Unified,
    "qwen2_5_vl": qwen.Qwen25,
    **dict.fromkeys(["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"], qwen.Qwen3),
    "llava": llava.build,
    "mistral3": llava.Pixtral,
}
