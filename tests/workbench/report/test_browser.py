"""The report in Chromium, with scripts off."""

import dataclasses
import shutil

import numpy as np
import pytest
from altered_runs import ODD_NAMES, altered

from sharedparts import write_report

pytestmark = pytest.mark.slow


def test_the_explorer_works_by_keyboard_on_a_narrow_screen(toy_run, tmp_path):
    api, chromium = pytest.importorskip("playwright.sync_api"), shutil.which("chromium")
    if chromium is None:
        pytest.skip("install chromium")
    run = altered(toy_run, categories=(*ODD_NAMES[:-1], "w" * 80))
    test = run.corpus_[::8]
    predicted = run.log_likelihood(test).argmax(axis=1).astype(np.int32)
    wrong = dataclasses.replace(test, category_index=(predicted + 1) % 6)
    write_report(run, tmp_path / "a.html", test=wrong)

    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(viewport={"width": 360, "height": 700}, java_script_enabled=False)
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "a.html").as_uri())

        def showing():
            return [each.get_attribute("id") for each in page.locator("section:visible").all()]

        assert showing() == ["part-0", "category-0", "mistake-0"]
        page.locator('.picker [href="#part-0"]').focus()
        for key in ("Tab", "Tab", "Enter"):
            page.keyboard.press(key)
        api.expect(page.locator("#part-2")).to_be_in_viewport()
        assert showing()[0] == "part-2"
        assert "the overlap is" in page.inner_text("#part-2")

        heaviest = run.estimates_["part_weights"][0, :, 2].argmax()
        for key in ("Tab", "Enter"):
            page.keyboard.press(key)
        api.expect(page.locator(f"#category-{heaviest}")).to_be_in_viewport()
        rows = page.locator(f"#category-{heaviest} li").all()
        assert len({row.get_attribute("style") for row in rows}) == len(rows) > 1

        page.locator('.picker [href="#mistake-5"]').click()
        assert "was taken for" in page.inner_text("#mistake-5")
        assert page.locator("#mistake-5 circle").count() > 10
        page.locator('.picker [href="#category-5"]').click()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert all(url.startswith(("data:", (tmp_path / "a.html").as_uri())) for url in requests)
