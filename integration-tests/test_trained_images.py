"""SmolVLM from the hub, against transformers."""

import openai
import pytest
import transformers

from harness import SMOL_VLM, Server
from outside_tools import SCRIPTS, chromium, python_environment, succeed
from tiny_vision import VisionReference, assert_sees_as, photograph, picture, turned, user_message

pytestmark = [pytest.mark.hub, pytest.mark.slow]
QUESTION = "What is in this picture?"


def test_ten_pictures_get_transformers_answers_in_float32():
    # Narrow pictures have few tiles, and so keep the test short.
    messages = [
        [photograph("flower", (900, 420)), QUESTION],
        [photograph("china", (300, 1300), "PNG"), "Describe the building."],
        [photograph("china", (4032, 1000), quality=92, **turned(6)), QUESTION],
        [photograph("flower", (640, 150), "WEBP"), "What colour is it?"],
        [photograph("china", (400, 90), "GIF", "P"), QUESTION],
        [photograph("flower", (50, 210), mode="L", progressive=True), QUESTION],
        [picture(333, 71, mode="RGBA"), "Which shapes are there?"],
        [picture(2000, 3), QUESTION],
        [
            "Compare ",
            photograph("china", (800, 200)),
            " with ",
            photograph("flower", (190, 800), mode="CMYK"),
            ".",
        ],
    ]
    reference = VisionReference(SMOL_VLM, transformers.AutoProcessor.from_pretrained(SMOL_VLM))
    with Server(SMOL_VLM, "--dtype", "float32") as server:
        for parts in messages:
            assert_sees_as(server, reference, parts, 16)


def test_a_phones_photograph_is_seen_through_the_openai_client_and_a_pasted_one_in_the_page(tmp_path):
    python, browser = python_environment("playwright", "playwright") / "python", chromium()
    large = photograph("flower", (4032, 3024), quality=100, subsampling=0)
    (pasted := tmp_path / "pasted.jpg").write_bytes(photograph("flower"))
    with Server(SMOL_VLM, "--num-shard", 2) as server:
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
            reply = client.chat.completions.create(
                model="any", messages=[user_message([large, QUESTION])], max_tokens=30, temperature=0
            )
        assert "flower" in reply.choices[0].message.content
        assert "flower" in succeed(python, SCRIPTS / "paste_picture.py", server.url, browser, pasted)
