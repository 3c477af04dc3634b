"""Picks a model in headless Chromium, sees Markdown rendered and HTML left as text, and sees a restart."""

import json
import os
import signal
import sys
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

ANSWER = """# Title
Some **bold**, *slanted* and `a < b`, with snake_case_name and 2 * 3 * 4.
<img src=x onerror="window.hacked=1"> [bad](javascript:alert(1)) ![picture](https://example.com/a.png)

1. One
   - Inner
2. Two

| A | B |
|---|---|
| 1 | 2 |

```html
<script>window.hacked = 1</script>
```"""
url, chromium, screenshots = sys.argv[1:]

with sync_playwright() as playwright:
    expect.set_options(timeout=120_000)
    page = playwright.chromium.launch(executable_path=chromium).new_page()
    faults = []
    page.on("pageerror", lambda error: faults.append(error))

    def dictate(route):
        fields = {"guided_choice": [ANSWER]}
        route.continue_(post_data=json.dumps(route.request.post_data_json | fields))

    page.route("**/v1/chat/completions", dictate)
    page.goto(f"{url}/ui")
    expect(page.locator("#picker option")).to_have_text(["first", "second"])
    expect(page.locator("#state")).to_have_text("sleeping")
    page.locator("#picker").select_option("second")
    page.locator("#prompt").fill("Hello")
    page.locator("#prompt").press("Enter")
    expect(page.locator(".assistant .note")).to_contain_text("tokens in")

    answer = page.locator(".assistant .content")
    texts = {
        "h4": "Title",
        "strong": "bold",
        "em": "slanted",
        "p code": "a < b",
        "ol ul li": "Inner",
        "a": "picture",
    }
    for selector, text in (texts | {"pre": "<script>window.hacked = 1</script>"}).items():
        expect(answer.locator(selector)).to_have_text(text)
    expect(answer.locator("td")).to_have_text(["1", "2"])
    expect(answer).to_contain_text('<img src=x onerror="window.hacked=1"> [bad](javascript:alert(1))')
    assert answer.locator("img, script").count() == 0 and page.evaluate("window.hacked") is None

    status = page.request.get(f"{url}/status").json()
    assert [each["state"] for each in status["models"]] == ["sleeping", "ready", "sleeping"]
    os.kill(status["shards"][0]["pid"], signal.SIGKILL)
    expect(page.locator("#last-failure")).to_contain_text("was killed by SIGKILL")
    page.screenshot(path=Path(screenshots) / "models.png")
    assert not faults, faults
