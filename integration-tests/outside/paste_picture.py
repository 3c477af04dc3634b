"""Pastes a picture into the page in headless Chromium, asks about it, and prints the answer."""

import sys
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

PASTE = """(box, bytes) => {
  const clipboardData = new DataTransfer();
  clipboardData.items.add(new File([new Uint8Array(bytes)], "pasted.jpg", { type: "image/jpeg" }));
  box.dispatchEvent(new ClipboardEvent("paste", { clipboardData, bubbles: true }));
}"""
url, chromium, picture = sys.argv[1:]

with sync_playwright() as playwright:
    expect.set_options(timeout=120_000)
    page = playwright.chromium.launch(executable_path=chromium).new_page()
    page.goto(f"{url}/ui")
    expect(page.get_by_role("button", name="Add an image")).to_be_visible()
    page.get_by_text("Sampling settings").click()
    page.locator("[name=temperature]").fill("0")
    page.locator("[name=max_tokens]").fill("30")
    for _ in range(2):
        page.locator("#prompt").evaluate(PASTE, list(Path(picture).read_bytes()))
    expect(page.locator("#attachments img")).to_have_count(2)
    page.get_by_title("Remove this image").first.click()
    page.locator("#prompt").fill("What is in this picture?")
    page.locator("#prompt").press("Enter")
    expect(page.locator(".user img")).to_have_count(1)
    expect(page.locator(".assistant .note")).to_contain_text("tokens in")
    page.screenshot(path=Path(picture).with_name("page.png"))
    print(page.locator(".assistant .content").text_content())
