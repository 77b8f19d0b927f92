"""The report in Chromium, at the widths of a desktop and of a phone, by mouse and by keyboard."""

import dataclasses
import re
import shutil

import numpy as np
import pytest
from altered_runs import ODD_NAMES, altered

from sharedparts import SharedParts, write_report
from sharedparts.model.corpus import UNLABELLED, as_one_category

pytestmark = pytest.mark.slow
WIDTHS = pytest.mark.parametrize("width", [1200, 360])
SETTINGS = {"num_warmup": 30, "num_samples": 4, "progress": False}


@pytest.fixture(scope="module")
def browser():
    api, chromium = pytest.importorskip("playwright.sync_api"), shutil.which("chromium")
    if chromium is None:
        pytest.skip("install chromium")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="module")
def reports(toy_run, quick, planted, tmp_path_factory):
    """The pages' folder, the run with 256 parts, and its test images, all labelled wrongly."""
    folder = tmp_path_factory.mktemp("reports")
    run = SharedParts(256, **SETTINGS).fit(toy_run.corpus_)
    run = altered(run, categories=(*ODD_NAMES[:-1], "w" * 80))
    test = run.corpus_[::8]
    predicted = np.array([*map(run.corpus_.categories.index, run.predict(test))], np.int32)
    test = dataclasses.replace(test, category_index=(predicted + 1) % 6)
    write_report(run, folder / "many.html", test=test)
    bare = as_one_category(toy_run.corpus_, UNLABELLED)
    write_report(SharedParts(12, **SETTINGS).fit(bare), folder / "unlabelled.html")
    train, held_out = (x.to_frame().rename(columns={"x": "east", "image": "plot"}) for x in planted)
    table_run = quick(columns={"image": "plot", "position": ["east", "y"]})
    with pytest.warns(UserWarning, match="not used"):
        table_run.fit(train.assign(note="<b>"))
    write_report(table_run, folder / "points.html", test=held_out.assign(label="category 0"))
    return folder, run, test


@pytest.fixture
def visit(browser, reports):
    """Opens a page, which must raise no error, fetch nothing, and fit the window's width."""
    pages, faults = [], []

    def visit(name, width=1200, address="", **options):
        pages.append(page := browser.new_page(viewport={"width": width, "height": 700}, **options))
        page.on("pageerror", faults.append)
        page.on("request", lambda x: x.url.startswith(("data:", "file:")) or faults.append(x.url))
        page.goto((reports[0] / f"{name}.html").as_uri() + address)
        return page

    yield visit
    for page in pages:
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        page.close()
    assert not faults


def showing(page):
    return page.locator("section:visible").evaluate_all("all => all.map(each => each.id)")


def cards(page, field):
    return page.locator(".cards a:visible").evaluate_all(f"all => all.map(x => x.dataset.{field})")


@WIDTHS
def test_the_three_choices_are_independent_and_kept_in_the_address(visit, width):
    page = visit("many", width)
    page.click('.picker [href="#mistake-5"]')
    page.click('.picker [href="#category-3"]')
    link = page.locator("#category-3 li a").nth(1)
    before, chosen = showing(page), [link.get_attribute("href")[1:], "category-3", "mistake-5"]
    link.click()
    assert showing(page) == chosen
    assert 0 <= page.locator(f"#{chosen[0]} h3").bounding_box()["y"] < 700
    assert showing(visit("many", width, "#" + page.url.split("#")[1])) == chosen
    page.reload()
    assert showing(page) == chosen
    page.go_back()
    assert showing(page) == before
    assert showing(visit("many", width, '#part=<b>"&category=99'))[1] == "category-0"


@WIDTHS
@pytest.mark.parametrize("name", ["many", "unlabelled", "points"])
def test_arrow_keys_move_through_the_lists(visit, name, width):
    page = visit(name, width)
    page.click('.cards [href="#part-1"]')
    page.keyboard.press("ArrowRight")
    assert showing(page)[0] == "part-2"
    page.keyboard.press("End")
    assert showing(page)[0] == f"part-{len(cards(page, 'weight')) - 1}"
    page.keyboard.press("Tab")
    assert not page.evaluate("document.activeElement.closest('.cards')")
    for place, kind in enumerate(("category", "mistake") * (name != "unlabelled"), 1):
        page.focus(f'.picker [href="#{kind}-0"]')
        for key in "ArrowDown", "ArrowDown", "ArrowUp":
            page.keyboard.press(key)
        assert showing(page)[place] == f"{kind}-1"


@WIDTHS
def test_parts_are_sorted_and_filtered_and_their_counts_match_their_tables(visit, reports, width):
    page, run = visit("many", width), reports[1]
    weights = run.estimates_["part_weights"][run.diagnosis_.best_chain]
    users = (weights >= 0.01).sum(axis=0)
    assert page.locator(".cards a").count() == 256
    page.select_option("[name=sort]", "sharing")
    assert [*map(int, cards(page, "sharing"))] == sorted(users, reverse=True)
    page.locator(".cards a").first.click()
    panel = page.locator("section:visible").first
    assert f"Used by {users.max()} of 6" in panel.inner_text()
    assert panel.locator("td a").count() == users.max()
    page.fill("[name=weight]", "0.5")
    page.reload()
    assert len(cards(page, "weight")) == (weights.mean(axis=0) >= 0.005).sum()
    page.fill("[name=weight]", "")
    page.select_option("[name=recurs]", "no")
    unstable = np.flatnonzero(~run.posterior_["alignment"]["agreed"].values)
    assert page.locator(".cards a:visible .unstable").count() == len(unstable) > 0
    assert f"{256 - len(unstable)} of 256 parts recur" in page.inner_text("#verdict")
    page.locator(".bars > div a").first.click()
    assert showing(page)[0] == f"part-{weights[0].argmax()}"


def test_a_mistake_adds_up_to_the_margin_between_its_two_labels(visit, reports):
    (_, run, test), page = reports, visit("many")
    scores = run.log_likelihood(test)
    truth = np.searchsorted(run.classes_, test.labels)
    margins = scores.max(axis=1) - scores[np.arange(len(test)), truth]
    found = []
    for panel in page.locator("[id^=mistake-]").all():
        *terms, margin = map(float, panel.locator(".sum tr > :last-child").all_text_contents()[1:])
        assert sum(terms) == pytest.approx(margin, abs=1e-6)
        for side, nats in zip(("predicted", "true"), terms, strict=False):
            rows = panel.locator(f".side.{side} data").all_text_contents()
            assert sum(map(float, rows)) == pytest.approx(abs(nats), abs=1e-6)
            assert panel.locator(f".dots.{side} path").count() > 0
        assert abs(terms[2]) < 30
        found.append(margin)
    assert sorted(found) == pytest.approx(sorted(margins), abs=0.1)


@WIDTHS
@pytest.mark.parametrize("name", ["many", "points"])
def test_charts_are_not_shrunk(visit, name, width):
    page = visit(name, width)
    shrunk = "all => all.some(x => x.width < 0.9 * x.getAttribute('width'))"
    assert not page.locator(".charts img").evaluate_all(shrunk)


def test_every_ellipse_lies_within_its_drawing(visit):
    reach = """all => Math.max(...all.flatMap(each => {
        const view = each.closest("svg").viewBox.baseVal;
        const matrix = each.transform.baseVal.consolidate().matrix;
        const [rx, ry] = [each.rx.baseVal.value, each.ry.baseVal.value];
        const [across, down] = [[matrix.a, matrix.c], [matrix.b, matrix.d]].map(
            ([first, second]) => Math.hypot(first * rx, second * ry));
        return [across - matrix.e, matrix.e + across - 300, down - matrix.f,
                matrix.f + down - view.height];
    }))"""
    assert -150 < visit("many").locator(".drawing ellipse:not(.evidence)").evaluate_all(reach) < 0


def test_a_page_leaves_out_what_does_not_apply(visit):
    text = visit("unlabelled").inner_text("body")
    assert not re.search(r"(?i)categor|no label|held-out|mistake", text)
    text = visit("points").inner_text("body")
    assert "east" in text
    assert not re.search(
        r"(?i)photo|image|\bwords?\b", text + visit("points").text_content("#verdict")
    )


def test_without_scripts_it_is_a_document(visit):
    page = visit("many", 360, java_script_enabled=False)
    assert len(showing(page)) == 256 + 6 + 6
    assert not page.is_visible(".controls")


@WIDTHS
def test_a_table_opens_with_both_verdicts_its_warnings_and_the_maps(visit, width):
    page = visit("points", width)
    assert page.locator("h2").first.get_attribute("id") == "maps"
    assert "checks of how much groups differ" in page.inner_text("#model-verdict")
    assert "['note'] are not used" in page.inner_text("#warnings")
    ticks = page.locator(".panels .drawing:has(.axis)").evaluate_all(
        "all => all.map(x => [...x.querySelectorAll('.axis text')].map(y => y.textContent).join())"
    )
    assert len({*ticks[:7]}) == 1
    assert ticks[0].count(",") >= 6


@WIDTHS
def test_the_reader_picks_two_categories_and_a_type(visit, width):
    page = visit("points", width)

    def difference():
        picture = page.get_attribute("#difference image", "href")
        return picture, page.get_attribute("#difference .outline", "d")

    first, density = difference(), page.get_attribute("[data-category='0'] image", "href")
    assert first[1].startswith("M")
    page.select_option("[name=b]", "2")
    assert page.inner_text("#difference h3") == "category 0 minus category 2"
    assert (second := difference()) != first
    page.select_option("[name=a]", "2")
    page.select_option("[name=b]", "0")
    assert (difference(), page.get_attribute("#difference", "class")) == (second, "reversed")
    page.select_option("[name=only]", "3")
    page.reload()
    assert difference() != second
    assert page.get_attribute("[data-category='0'] image", "href") != density


def test_parts_are_filtered_by_type_and_mistakes_are_named(visit):
    page = visit("points")
    page.select_option("[name=type]", "1")
    assert 0 < len(found := cards(page, "types")) < 4
    assert all("1" in types.split() for types in found)
    assert re.search(r"plot \d+, by \d+\.\d nats", page.inner_text('.picker [href="#mistake-0"]'))


def test_back_returns_to_the_earlier_view(visit):
    page = visit("many")
    page.click('.contents [href="#checks"]')
    page.go_back()
    page.wait_for_function("scrollY < 300")
    page.locator("#category-0 li a").first.click()
    before = page.evaluate("history.length")
    for _ in range(10):
        page.keyboard.press("ArrowRight")
    assert page.evaluate("history.length") == before
    page.go_back()
    page.wait_for_function(
        "Math.abs(document.getElementById('category-0').getBoundingClientRect().y) < 700"
    )


def test_a_part_that_is_picked_by_keyboard_comes_into_view(visit):
    page = visit("many", 390)
    page.focus('.cards [href="#part-0"]')
    page.evaluate(
        "scrollBy(0, document.activeElement.getBoundingClientRect().bottom - innerHeight)"
    )
    page.keyboard.press("ArrowRight")
    assert 0 < page.locator("#part-1 h3").bounding_box()["y"] < 500


def test_a_mistake_shows_the_plain_photo_and_all_its_parts(visit):
    panel = visit("many").locator("#mistake-0")
    assert panel.locator(".plain image").evaluate("x => getComputedStyle(x).opacity") == "1"
    assert panel.locator("ellipse").count() == panel.locator(".rows li").count() > 0
    panel.locator("summary").first.click()
    assert panel.locator("details a:visible").count() > 0
