import base64
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from altered_runs import ODD_NAMES, altered, with_photos_gone

from sharedparts import evaluate, write_report

ALWAYS = {"traces", "stability", "examples", "words"}
OF_TRAINING = ALWAYS | {"sharing", "positions"}


class Page(HTMLParser):
    """A report's tags, text and links, and each figure's SVG."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.links, self.pictures = set(), "", [], {}
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.add(tag)
        self.links += [attributes[name] for name in ("src", "href") if name in attributes]
        if tag == "figure":
            self.figure = attributes["id"]
        if tag == "img" and "svg" in attributes["src"][:20]:
            svg = base64.b64decode(attributes["src"].split(",")[1])
            self.pictures[self.figure] = ElementTree.fromstring(svg)

    def handle_data(self, data):
        self.text += data

    def words_in(self, figure):
        return [text.text for text in self.pictures[figure].findall(".//{*}text")]


@pytest.mark.slow
def test_a_full_report_has_every_plot_and_keeps_names_as_text(toy_run, toys, tmp_path):
    run = altered(toy_run, categories=ODD_NAMES)
    test = run.corpus_[::4]
    write_report(run, tmp_path / "a.html", test=test, negatives=toys / "background" / "test")
    page = Page(tmp_path / "a.html")

    assert set(page.pictures) == OF_TRAINING | {"confusion", "roc"}
    assert all(link.startswith(("data:", "#")) for link in page.links)
    assert run.diagnosis_.message in page.text
    assert f"Balanced accuracy{evaluate(run, test).balanced_accuracy:.3f}" in page.text
    assert "script" not in page.tags
    assert not any(svg.findall(".//{*}script") for svg in page.pictures.values())
    for name in (*ODD_NAMES[:-1], "a\\x07b"):
        assert name in page.text
        for figure in ("examples", "sharing", "words", "positions", "confusion"):
            assert name in page.words_in(figure)


@pytest.mark.slow
def test_a_report_does_without_moved_photos_and_test_data(toy_run, tmp_path):
    write_report(with_photos_gone(toy_run, tmp_path / "<b>\udcff"), tmp_path / "a.html")
    page = Page(tmp_path / "a.html")
    assert set(page.pictures) == OF_TRAINING
    assert not any(link.startswith("data:image/jpeg") for link in page.links)
    assert re.search(r"<b>\\udcff/\d+.png has moved", page.text)
    assert "--test DATA --negatives DIR" in page.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "figures", "reason"),
    [
        ({"model": "unshared_parts"}, {"positions"}, "none is shared"),
        ({"model": "author_topic"}, {"sharing"}, "no positions"),
        ({"model": "lda"}, {"sharing"}, "no positions"),
        ({"reference": False}, {"positions", "sharing"}, "without reference"),
        ({"inference": "svi"}, {"positions", "sharing"}, "For ROC curves"),
    ],
    ids=["unshared", "author-topic", "lda", "aligned", "svi"],
)
def test_other_runs_get_the_plots_that_apply(quick, planted, tmp_path, settings, figures, reason):
    write_report(quick(**settings).fit(planted[0]), tmp_path / "a.html", test=planted[1])
    page = Page(tmp_path / "a.html")
    assert set(page.pictures) == ALWAYS | {"confusion"} | figures
    assert reason in page.text


def test_a_mistake_leaves_an_earlier_report_alone(toy_run, toys, tmp_path):
    (tmp_path / "a.html").write_text("earlier")
    with pytest.raises(ValueError, match="test data as well as negatives"):
        write_report(toy_run, tmp_path / "a.html", negatives=toys / "background" / "test")
    with pytest.raises(FileNotFoundError, match="does not exist"):
        write_report(toy_run, tmp_path / "nowhere" / "a.html")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]
