"""Uses the page as a person would, in headless Chromium. The server runs SmolLM2 on 2 shards, with a key."""

import json
import os
import re
import signal
import sys
from pathlib import Path
from urllib.request import Request, urlopen

from playwright.sync_api import Browser, Page, expect, sync_playwright

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
url, key, chromium, gate, pictures = sys.argv[1:]
complaints: list[str] = []


def visit(browser: Browser, path: str, **device: object) -> Page:
    page = browser.new_page(**device)
    page.on("request", lambda sent: sent.url.startswith((url, "data:")) or complaints.append(sent.url))
    page.on("pageerror", lambda error: complaints.append(error.message))
    page.on("console", lambda line: "Content Security Policy" in line.text and complaints.append(line.text))
    page.goto(url + path)
    return page


def ask(page: Page, message: str) -> None:
    expect(page.get_by_label("Message", exact=True)).to_be_focused()
    page.keyboard.insert_text(message)
    page.keyboard.press("Enter")


def set_up(page: Page, **settings: str) -> None:
    page.get_by_text("Sampling settings").press("Enter")
    for name, value in settings.items():
        page.locator(f"[name={name}]").fill(value)
    page.get_by_text("Sampling settings").press("Enter")
    page.keyboard.press("Tab")


def shard_pid(rank: int) -> int:
    return json.load(urlopen(Request(f"{url}/status", headers={"x-api-key": key})))["shards"][rank]["pid"]


def chat_through_a_crash(page: Page) -> None:
    answer, note = page.locator(".assistant .content").last, page.locator(".assistant .note").last
    expect(page.locator("#shards .badge")).to_have_text(["loading"] * 2)
    expect(page.locator("#state")).to_have_text("starting")
    Path(gate).unlink()
    expect(page.locator("#state")).to_have_text("ready")

    ask(page, "What is the capital of France?")
    expect(note).to_contain_text("needs its API key")
    page.get_by_text("Sampling settings").click()
    page.get_by_role("button", name="New chat").click()
    set_up(page, key=key, temperature="0", max_tokens="150")
    page.keyboard.press("Enter")
    expect(note).to_contain_text("tokens in")
    expect(answer).to_contain_text("Paris")
    expect(page.locator("#model")).to_contain_text("SmolLM2")

    ask(page, "Write a short story about a lighthouse keeper there.")
    expect(answer).not_to_be_empty()
    Path(gate).touch()
    os.kill(victim := shard_pid(1), signal.SIGKILL)
    expect(page.locator("#state")).to_have_text("recovering")
    expect(page.locator("#reason")).to_contain_text("rank 1 was killed by SIGKILL")
    expect(page.locator("#loading")).to_be_visible()
    page.screenshot(path=f"{pictures}/recovering.png")
    written = answer.text_content()
    Path(gate).unlink()
    expect(page.locator("#shards .badge")).to_have_text(["serving"] * 2)
    expect(page.locator("#shards")).to_contain_text(f"pid {shard_pid(1)}")
    expect(note).to_contain_text("tokens in")
    expect(page.locator("#restarts")).to_have_text("1 restart")
    assert shard_pid(1) != victim
    assert answer.text_content().startswith(written) and answer.text_content() != written
    expect(page.locator("#peak")).not_to_have_text("peak 0")
    page.screenshot(path=f"{pictures}/light.png")
    page.emulate_media(color_scheme="dark")
    page.screenshot(path=f"{pictures}/dark.png")


def stop_and_show_markup(page: Page) -> None:
    expect(page.locator("#state")).to_have_text("ready")
    set_up(page, key=key)
    os.kill(shard_pid(0), signal.SIGSTOP)
    for stop in (page.get_by_role("button", name="Stop").tap, lambda: page.keyboard.press("Escape")):
        ask(page, "Go on")
        expect(page.locator("#blocks")).not_to_have_text(re.compile("^0 of"))
        expect(page.locator("#requests")).not_to_have_text("0 running, 0 waiting")
        stop()
        expect(page.locator(".assistant .note").last).to_have_text("Stopped")
        expect(page.locator("#requests")).to_have_text("0 running, 0 waiting")
        page.locator("#prompt").clear()
    os.kill(shard_pid(0), signal.SIGCONT)

    # The real model answers, held to the markup by a pattern.
    held = {"response_format": {"type": "regex", "value": MARKUP}}
    page.route("**/completions", lambda route: route.continue_(post_data=route.request.post_data_json | held))
    ask(page, MARKUP)
    expect(page.locator(".assistant .content").last).to_have_text(MARKUP)
    expect(page.locator(".user .content").last).to_have_text(MARKUP)
    expect(page.locator("#messages img, #messages b")).to_have_count(0)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    page.screenshot(path=f"{pictures}/phone.png", full_page=True)


def try_the_docs(page: Page) -> None:
    page.get_by_text("/info", exact=True).click()
    page.get_by_role("button", name="Try it out").click()
    page.get_by_role("button", name="Execute").click()
    expect(page.locator(".live-responses-table")).to_contain_text("max_total_tokens")
    page.screenshot(path=f"{pictures}/docs.png")


with sync_playwright() as playwright:
    expect.set_options(timeout=120_000)
    browser = playwright.chromium.launch(executable_path=chromium)
    chat_through_a_crash(visit(browser, "/ui", viewport={"width": 1180, "height": 700}))
    stop_and_show_markup(
        visit(browser, "/ui/", viewport={"width": 360, "height": 700}, is_mobile=True, has_touch=True)
    )
    try_the_docs(visit(browser, "/docs"))
    assert not complaints, complaints
