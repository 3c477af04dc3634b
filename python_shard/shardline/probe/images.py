"""Chooses the limits on images, and tells the launcher how an image is written in a prompt."""

import json
from collections.abc import Iterator

from shardline.memory.devices import Devices
from shardline.models.assembly import Vision
from shardline.proto import control_pb2 as control

# A tower's workspace grows with an image's tokens, and its time with their square.
DEFAULT_TOKENS = {"cpu": 2048, "cuda": 4096}
# This is a 24-megapixel photograph, or a 6K screen.
DEFAULT_PIXELS = 25_000_000
# These are tried where memory is short. Most JPEG files can still be decoded, at a smaller size.
SMALL_TOKENS, SMALL_PIXELS = 1152, 4_200_000


def limits_to_try(
    settings: control.Settings, devices: Devices, text: control.TextFiles
) -> Iterator[control.Images]:
    added = json.loads(text.tokenizer_json or "{}").get("added_tokens")
    tokens = [token for token in added if isinstance(token, dict)] if isinstance(added, list) else []
    spellings = {token["id"]: token["content"] for token in tokens if _is_token(token)}
    for max_tokens, max_pixels in (
        (DEFAULT_TOKENS[devices.kind], DEFAULT_PIXELS),
        (SMALL_TOKENS, SMALL_PIXELS),
    ):
        yield control.Images(
            max_tokens=settings.max_image_tokens or max_tokens,
            max_pixels=settings.max_image_pixels or max_pixels,
            spellings=spellings,
        )


def describe(vision: Vision, limits: control.Images) -> control.Images:
    tower = vision.tower
    return control.Images(
        max_tokens=limits.max_tokens,
        max_pixels=limits.max_pixels,
        largest_image=tower.max_tokens,
        token_id=tower.token_id,
        marker=tower.marker,
        placeholder=tower.placeholder,
        two_way=bool(vision.text_side.two_way),
        spellings=tower.spellings,
    )


def _is_token(token: dict[str, object]) -> bool:
    number = token.get("id")
    return type(number) is int and 0 <= number < 1 << 32 and isinstance(token.get("content"), str)
