"""Takes page.png. First run: megarun serve HuggingFaceTB/SmolLM2-135M-Instruct"""

import shutil
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

with sync_playwright() as playwright:
    browser = playwright.chromium.launch(
        executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
    )
    page = browser.new_page(viewport={"width": 1140, "height": 760}, device_scale_factor=1.5)
    page.set_default_timeout(300_000)
    page.goto(sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8000")
    prompt = "The lighthouse keeper climbed the stairs one last time, and"
    for label, text in {"Prompt": prompt, "Max new tokens": "150", "Seed": "3"}.items():
        page.get_by_label(label, exact=True).fill(text)
    page.get_by_role("button", name="Generate").click()
    page.locator(".continue:enabled").wait_for()
    page.locator(".token").nth(24).hover()
    page.screenshot(path=Path(__file__).with_suffix(".png"))
