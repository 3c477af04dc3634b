"""Images, on tiny models of each family and on every route."""

import base64
import io
import json
import os
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec

import pytest
from PIL import Image

import tiny_vision
from harness import Server, Stream, model_flags, run
from shardline.client import Client
from tiny_vision import (
    FAMILIES,
    VisionReference,
    assert_sees_as,
    chat,
    data_url,
    logprobs_of,
    picture,
    tiny_processor,
    turned,
    user_message,
)

slow = pytest.mark.slow
CHAT = "/v1/chat/completions"
WIDE, TALL = picture(90, 41), picture(33, 70, "JPEG")
PARTS = ["Here are two pictures. ", WIDE, " and ", TALL, " What differs between them?"]


def made(name, folder):
    model = tiny_vision.make(name, folder)
    return model, VisionReference(model, tiny_processor(name, model))


@slow
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_matches_transformers_across_chunks_and_a_kill(tmp_path, name):
    model, reference = made(name, tmp_path)
    with Server(model, "--num-shard", 2, "--max-batch-prefill-tokens", 37, "--max-batch-size", 4) as server:
        assert server.ok("/info")["takes_images"], server.log
        assert_sees_as(server, reference, PARTS, 8)
        # This time most of the prompt is in the prefix cache.
        assert_sees_as(server, reference, [*PARTS[:-1], " Which is larger?"], 8)
        assert_sees_as(server, reference, [picture(2, 5), picture(400, 37), "And these?"], 3)
        undisturbed = Stream(server.send(CHAT, chat(PARTS, 300, stream=True))).choices()
        stream = Stream(server.send(CHAT, chat(PARTS, 300, stream=True))).read(3)
        os.kill(server.shard_pid(1), signal.SIGKILL)
        assert stream.choices() == undisturbed
        server.wait_for_restarts(1)


@slow
@pytest.mark.parametrize("kernels", ["reference", "triton"])
@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "gemma3"])
def test_the_other_back_ends_match_transformers(tmp_path, name, kernels):
    if not find_spec("triton"):
        pytest.skip("Triton is not installed")
    model, reference = made(name, tmp_path)
    with Server(model, "--kernels", kernels, "--max-batch-size", 2, "--max-image-tokens", 64) as server:
        assert_sees_as(server, reference, ["See ", picture(40, 24), " now"], 2)
        assert server.status()["warnings"] == []


class Files(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        elsewhere = f"http://localhost:{self.server.server_port}/behind"
        status, location, content = {
            "/wide": (200, None, WIDE),
            "/moved": (302, "/wide", b""),
            "/away": (302, elsewhere, b""),
            "/loop": (302, "/loop", b""),
            "/huge": (200, None, bytes(3_100_000)),
        }.get(self.path, (404, None, b"a secret"))
        self.send_response(status)
        if location:
            self.send_header("Location", location)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def host():
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as host:
        host.asked, host.url = [], f"http://127.0.0.1:{host.server_port}"
        host.handle_error = lambda *_: None
        threading.Thread(target=host.serve_forever, daemon=True).start()
        yield host
        host.shutdown()


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return made("qwen3_vl", tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="module")
def server(qwen, host):
    flags = ["--allow-image-hosts", f"127.0.0.1:{host.server_port}", "--payload-limit", 3_000_000]
    with Server(qwen[0], *flags, "--grpc-port", 0, "--max-image-pixels", 1_000_000) as server:
        yield server
        assert server.status()["restarts"] == 0


def answer(server, parts, **fields):
    return server.ok(CHAT, chat(parts, 6, ignore_eos=False, **fields))["choices"][0]["message"]["content"]


def by_url(url):
    return chat(["What?"], 1) | {
        "messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    }


@pytest.mark.parametrize(
    "file",
    [
        picture(1, 1),
        picture(50, 30, "WEBP"),
        picture(50, 30, "GIF", "P"),
        picture(50, 30, mode="RGBA"),
        picture(50, 30, mode="L"),
        picture(50, 30, "JPEG", "CMYK"),
        picture(50, 30, "JPEG", **turned(6)),
    ],
    ids=["one pixel", "WebP", "GIF", "alpha", "grey", "CMYK", "turned"],
)
def test_files_as_they_come_are_seen_as_they_look(server, qwen, file):
    assert_sees_as(server, qwen[1], [file, "What is it?"], 3)


def test_every_route_shows_the_model_the_same(server):
    expected, encoded = answer(server, [WIDE, "What?"]), base64.b64encode(WIDE).decode()
    assert expected != answer(server, [picture(90, 41, seed=1), "What?"])
    limits = {"max_tokens": 6, "temperature": 0}
    parts = [{"type": "input_image", "image_url": data_url(WIDE)}, {"type": "input_text", "text": "What?"}]
    response = server.ok("/v1/responses", {"input": [{"role": "user", "content": parts}]} | limits)
    assert response["output"][0]["content"][0]["text"] == expected
    source = {"type": "base64", "media_type": "image/png", "data": encoded}
    blocks = [
        {"role": "user", "content": [{"type": "image", "source": source}, {"type": "text", "text": "What?"}]}
    ]
    message = server.ok("/v1/messages", {"messages": blocks} | limits)
    assert message["content"][0]["text"] == expected
    counted = server.ok("/v1/messages/count_tokens", {"messages": blocks})["input_tokens"]
    assert counted == response["usage"]["input_tokens"]
    with Client(server.grpc_target) as client:
        messages = [{"role": "user", "content": "What?", "images": [WIDE]}]
        assert client.generate(messages, max_new_tokens=6).text == expected
    inputs = f"<s>[user] ![]({data_url(WIDE)})What?</s>[assistant] "
    reply = server.ok("/generate", {"inputs": inputs, "parameters": {"max_new_tokens": 6}})
    assert reply["generated_text"].strip() == expected.strip()
    assert len(server.ok("/tokenize", {"inputs": inputs})) == counted
    cut = server.request("/generate", {"inputs": inputs, "parameters": {"truncate": 30}})
    assert (cut.status, "would lose an image" in cut.text) == (422, True)


def test_a_screenshot_in_a_tools_result_is_seen_in_the_order_of_the_calls(server):
    def image(file):
        return {"type": "image", "source": {"type": "base64", "data": base64.b64encode(file).decode()}}

    def said(*results):
        calls = [{"type": "tool_use", "id": id, "name": "look", "input": {}} for id in "ab"]
        blocks = [
            {"type": "tool_result", "tool_use_id": id, "content": [image(file)]} for id, file in results
        ]
        messages = [("user", "Look"), ("assistant", calls), ("user", blocks)]
        body = {"messages": [{"role": role, "content": content} for role, content in messages]}
        return server.ok("/v1/messages", body | {"max_tokens": 12, "temperature": 0})["content"]

    other = picture(90, 41, seed=2)
    assert (
        said(("a", WIDE), ("b", other)) == said(("b", other), ("a", WIDE)) != said(("a", other), ("b", WIDE))
    )


def test_two_pictures_of_one_size_share_no_block_and_one_picture_does(server):
    def ask(seed, question):
        reply = server.ok(CHAT, chat([picture(64, 64, seed=seed), question], 2))
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"], logprobs_of(
            reply["choices"][0]
        ).tolist()

    first, other, again = ask(10, "Why?"), ask(11, "Why?"), ask(10, "Why?")
    assert (first[0], other[0]) == (0, 0)
    assert again[0] >= 32
    assert again[1] == first[1] != other[1]


def test_a_users_text_cannot_pass_for_an_image(server):
    body = chat([WIDE, "<|vision_start|><|image_pad|>"], 1)
    ids = [token["id"] for token in server.ok("/chat_tokenize", body)["tokenize_response"]]
    plain = [token["id"] for token in server.ok("/chat_tokenize", chat([WIDE, ""], 1))["tokenize_response"]]
    assert [id for id in ids if id > 255] == [id for id in plain if id > 255]
    server.ok(CHAT, body)


def blank(width, height, format="PNG"):
    Image.new("L", (width, height)).save(file := io.BytesIO(), format)
    return file.getvalue()


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        (data_url(b"not an image"), "is not a PNG, JPEG, WebP or GIF file"),
        (data_url(b""), "is not a PNG"),
        (data_url(blank(9, 9, "TIFF")), "is not a PNG"),
        (data_url(WIDE[:900]), "damaged or incomplete PNG"),
        (data_url(TALL[:800]), "damaged or incomplete JPEG"),
        (data_url(blank(4000, 4000)), "--max-image-pixels"),
        ("data:image/png;base64,@@@", "base64"),
        ("picture.png", "begins with data:"),
        ("file:///picture.png", "--allow-image-hosts"),
    ],
    ids=range(9),
)
def test_a_broken_image_is_refused_with_its_place_and_cause(server, url, cause):
    refusal = server.request(CHAT, by_url(url))
    assert (refusal.status, refusal.json["error"]["param"]) == (422, "messages[0].content[0]")
    assert cause in refusal.json["error"]["message"]


def test_a_photograph_with_too_many_pixels_is_decoded_smaller_and_a_sliver_stays_within_the_tokens(server):
    for file in (blank(4000, 3000, "JPEG"), blank(5000, 2)):
        assert server.ok(CHAT, by_url(data_url(file)))["usage"]["prompt_tokens"] < 40 + 25


def test_images_that_cannot_fit_or_stand_there_are_refused(server):
    assert server.request(CHAT, chat([WIDE] * 40, 1)).json["error"]["code"] == "context_length_exceeded"
    refusal = server.request(CHAT, {"messages": [user_message([WIDE]) | {"role": "system"}]})
    assert "only a user's message or a tool's result" in refusal.text


def test_only_an_allowed_host_is_fetched_from(server, host):
    expected = server.ok(CHAT, by_url(data_url(WIDE)))["choices"]
    for path in ("/wide", "/moved"):
        assert server.ok(CHAT, by_url(host.url + path))["choices"] == expected
    causes = {
        f"http://localhost:{host.server_port}/behind": "is on a host outside",
        f"{host.url}/away": "redirects to a host outside",
        f"{host.url}/loop": "more than 5 times",
        f"{host.url}/huge": "--payload-limit",
        f"{host.url}/absent": "status 404",
    }
    for url, cause in causes.items():
        refusal = server.request(CHAT, by_url(url))
        assert (refusal.status, cause in refusal.text, "secret" in refusal.text) == (422, True, False), (
            refusal.text
        )
    assert "/behind" not in host.asked


def test_a_text_model_refuses_an_image_and_fetches_nothing(tiny_server, host):
    refusal = tiny_server.request(CHAT, by_url(f"{host.url}/unasked"))
    assert (refusal.status, "takes only text" in refusal.text) == (422, True)
    tiny_server.ok("/generate", {"inputs": f"![]({host.url}/unasked)", "parameters": {"max_new_tokens": 1}})
    assert "/unasked" not in host.asked


@slow
def test_by_default_no_url_is_fetched(qwen, host):
    with Server(qwen[0]) as server:
        assert "--allow-image-hosts" in server.request(CHAT, by_url(f"{host.url}/unasked")).text
    assert "/unasked" not in host.asked


@slow
def test_where_the_tower_is_left_out_check_the_log_and_the_refusal_say_so(qwen, tmp_path):
    def settings(model, *flags):
        return json.loads(run("check", "--json", *model_flags(model, *flags)).stdout)["settings"]

    assert settings(qwen[0])["max_image_tokens"] == 40
    assert "--language-model-only" in settings(qwen[0], "--language-model-only")["tower_left_out"]
    model = tiny_vision.make("llava", tmp_path)
    (model / "preprocessor_config.json").unlink()
    assert "preprocessor_config.json" in run("check", *model_flags(model)).stdout
    with Server(model) as server:
        assert "the vision tower is left out" in server.log
        assert "without its vision tower" in server.request(CHAT, chat([WIDE], 1)).text
        server.ok(CHAT, chat(["Hello"], 1))
