"""`/ui` and `/docs`."""

import re
from urllib.parse import urljoin

import pytest

from harness import DEVICE, SMOL, Server, injecting
from outside_tools import SCRIPTS, chromium, python_environment, succeed


@pytest.mark.parametrize("page", ["/ui", "/docs/"])
def test_every_file_that_a_page_names_is_in_the_binary(tiny_server, page):
    reply = tiny_server.request(page)
    assert reply.headers["content-security-policy"].startswith("default-src 'self'")
    named = re.findall(r'(?:src|href)="(?!data:)([^"]+)"', reply.text)
    assert len(named) >= 3
    for name in named:
        assert "//" not in name
        connection = tiny_server.send(urljoin(page, name))
        assert connection.getresponse().status == 200, name
        connection.close()


def test_the_schema_has_every_type_that_it_refers_to(tiny_server):
    reply = tiny_server.request("/api-doc/openapi.json")
    assert set(re.findall(r'#/components/schemas/([^"]+)', reply.text)) <= set(
        reply.json["components"]["schemas"]
    )


@pytest.mark.slow
@pytest.mark.hub
def test_chromium_chats_and_watches_a_killed_shard_come_back(tmp_path):
    python, browser = python_environment("playwright", "playwright") / "python", chromium()
    (gate := tmp_path / "gate").touch()
    with Server(
        SMOL, "--num-shard", 2, "--api-key", "sesame", env=injecting(load_waits_while=gate), ready=False
    ) as server:
        succeed(python, SCRIPTS / "browse.py", server.url, "sesame", browser, gate, tmp_path)
        assert server.status()["restarts"] == 1
    print(f"the screenshots are in {tmp_path}")


@pytest.mark.slow
def test_chromium_picks_a_model_and_renders_markdown_safely(llama, tmp_path):
    python, browser = python_environment("playwright", "playwright") / "python", chromium()
    tables = "".join(f"[{name}]\nmodel-id = '{llama}'\n" for name in ("first", "second", "embedder"))
    (tmp_path / "models.toml").write_text(tables + "pooling = 'mean'\n")
    with Server(
        None, "serve", "--models", tmp_path / "models.toml", "--port", 0, "--device", DEVICE
    ) as server:
        succeed(python, SCRIPTS / "pick_a_model.py", server.url, browser, tmp_path)
        assert server.status()["restarts"] == 1
