"""`seawall console` in Chromium: by keyboard, at a phone's width, in the dark, and with nothing from elsewhere."""

import re

from playwright.sync_api import expect, sync_playwright

from tests.console.conftest import MARKUP
from tests.durable.support import on_sqlite, process
from tests.support.processes import program, wait_until

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@on_sqlite
def test_an_operator_steers_by_keyboard_on_a_phone(store, url, troubled, tmp_path):
    chromium = program("chromium", package="chromium")
    with process(tmp_path, "-m", "seawall", "console", url, "--port", "0") as server, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=FLAGS)
        page = browser.new_page(viewport={"width": 360, "height": 740}, color_scheme="dark")
        wait_until(lambda: "token=" in server.log.read_text())
        address = re.search(r"(http://127\.0\.0\.1:\d+/)\S+", server.log.read_text())
        complaints, requested = [], []
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("dialog", lambda dialog: complaints.append(dialog.message))
        page.on("request", lambda request: requested.append(request.url))
        expect.set_options(timeout=30_000)

        def press(name):
            """Tab to the link or button with this name, and press Enter."""
            assert page.evaluate("document.documentElement.scrollWidth") <= 360
            for _ in range(60):
                page.keyboard.press("Tab")
                if page.evaluate("document.activeElement.ariaLabel ?? document.activeElement.innerText") == name:
                    with page.expect_navigation():
                        return page.keyboard.press("Enter")
            raise AssertionError(f"the Tab key does not reach {name}")

        page.clock.install()
        page.goto(address[0])
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(15, 21, 27)"
        store.pause("receipts", by="bob")
        page.clock.fast_forward(5000)
        expect(page.get_by_text("paused by bob")).to_be_visible()
        press("Resume receipts")
        expect(page.get_by_role("status")).to_have_text("Resumed receipts.")

        press("Dead letters")
        press("Replay…")
        press("Replay 2 dead letters")
        page.keyboard.press("/")
        page.keyboard.type(MARKUP)
        press("Find")
        press(f"order.paid #{store.dead_letters.list()[0].number}")
        press("Show payload")
        expect(page.locator("pre").first).to_contain_text(MARKUP)

        assert not complaints and all(each.startswith(address[1]) for each in requested)
        assert "Replayed 2 dead letters." in server.log.read_text()
        browser.close()
