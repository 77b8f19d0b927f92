"""The ```python blocks of each page run in order, beside a folder of drawn photos."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code_of(page, language="python"):
    pattern = rf"^```{language}\n(.*?)^```"
    return re.findall(pattern, page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def printed_by(page, toys, folder, monkeypatch):
    shutil.copytree(toys, folder / "photos")
    (folder / "page.py").write_text("\n".join(code_of(page)), "utf-8")
    monkeypatch.setenv("MPLBACKEND", "agg")
    result = subprocess.run([sys.executable, "page.py"], cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


@pytest.mark.slow
@pytest.mark.rotating
@pytest.mark.parametrize("page", list(filter(code_of, PAGES[1:])), ids=lambda page: page.name)
def test_code_runs(page, toys, tmp_path, monkeypatch):
    printed_by(page, toys, tmp_path, monkeypatch)


@pytest.mark.slow
def test_the_readme_prints_what_it_shows(toys, tmp_path, monkeypatch):
    """Draws differ between processors, so numbers need agree only within Monte Carlo error."""
    shown, printed = (
        " ".join(code_of(PAGES[0], "text")),
        printed_by(PAGES[0], toys, tmp_path, monkeypatch),
    )
    for expected, found in zip(shown.split(), printed.split(), strict=True):
        if re.fullmatch(r"\d+\.\d+", expected):
            assert float(found) == pytest.approx(float(expected), abs=0.021)
        elif re.fullmatch(r"\d{3,}\.", expected):  # An effective sample size.
            assert float(found) == pytest.approx(float(expected), rel=0.4)
        else:
            assert found == expected


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_gallery_shows_the_code_that_is_tested():
    source = (ROOT / "tests/oracles/gallery.py").read_text("utf-8")
    blocks = code_of(ROOT / "docs/gallery.md", "py")
    assert len(blocks) > 10
    assert [block for block in blocks if block not in source] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
