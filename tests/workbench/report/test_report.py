import base64
import re
from collections import defaultdict
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from altered_runs import ODD_NAMES, altered, with_photos_gone

from sharedparts import evaluate, write_report
from sharedparts.storage.files import stamp_of

ALWAYS = {"traces", "examples", "words"}
OF_TRAINING = ALWAYS | {"positions"}


class Page(HTMLParser):
    """A report's tags, text and links, and each figure's SVG."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.links, self.ids = [], "", [], set()
        self.pictures = defaultdict(list)
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.append(tag)
        self.ids.add(attributes.get("id"))
        self.links += [attributes[name] for name in ("src", "href") if name in attributes]
        if tag == "figure":
            self.figure = attributes.get("id")
        if tag == "img" and "svg" in attributes["src"][:20]:
            svg = base64.b64decode(attributes["src"].split(",")[1])
            self.pictures[self.figure].append(ElementTree.fromstring(svg))

    def handle_data(self, data):
        self.text += data

    def words_in(self, figure):
        return [text.text for svg in self.pictures[figure] for text in svg.findall(".//{*}text")]


@pytest.mark.slow
def test_a_full_report_has_every_plot_and_keeps_names_as_text(toy_run, toys, tmp_path):
    run = altered(toy_run, categories=ODD_NAMES)
    test = run.corpus_[::4]
    write_report(run, tmp_path / "a.html", test=test, negatives=toys / "background" / "test")
    page = Page(tmp_path / "a.html")

    assert set(page.pictures) == OF_TRAINING | {"roc"}
    assert all(link.startswith(("data:", "#")) for link in page.links)
    assert run.diagnosis_.message in page.text
    assert f"Balanced accuracy{evaluate(run, test).balanced_accuracy:.3f}" in page.text
    assert {link[1:] for link in page.links if link.startswith("#")} <= page.ids
    assert page.tags.count("script") == 1
    assert not any(svg.findall(".//{*}script") for each in page.pictures.values() for svg in each)
    for name in (*ODD_NAMES[:-1], "a\\x07b"):
        assert name in page.text
        for figure in ("examples", "words", "positions"):
            assert name in page.words_in(figure)


@pytest.mark.slow
def test_a_report_does_without_moved_photos_and_test_data(toy_run, tmp_path):
    write_report(with_photos_gone(toy_run, tmp_path / "<b>\udcff"), tmp_path / "a.html")
    page = Page(tmp_path / "a.html")
    assert set(page.pictures) == OF_TRAINING
    assert not any(link.startswith("data:image/jpeg") for link in page.links)
    assert re.search(r"<b>\\udcff/\d+.png has moved", page.text)
    assert "--test DATA" in page.text
    assert not page.ids & {"results", "mistakes"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "sections", "text"),
    [
        ({"model": "unshared_parts"}, {"positions"}, "Parts per category"),
        ({"model": "author_topic"}, {"sharing"}, "without reference"),
        ({"model": "lda"}, {"sharing"}, "without reference"),
        ({"reference": False, "num_chains": 1}, {"positions", "sharing"}, "only one chain"),
        ({"inference": "svi"}, {"positions", "sharing"}, "SVI is approximate"),
    ],
    ids=["unshared", "author-topic", "lda", "aligned", "svi"],
)
@pytest.mark.rotating
def test_other_runs_get_the_sections_that_apply(quick, planted, tmp_path, settings, sections, text):
    write_report(quick(**settings).fit(planted[0]), tmp_path / "a.html", test=planted[1])
    page = Page(tmp_path / "a.html")
    assert page.ids & {"positions", "sharing"} == sections
    assert page.ids >= ALWAYS | {"results"} | {x[1:] for x in page.links if x.startswith("#")}
    assert text in page.text
    assert "num_chains" not in settings or "Stability" not in page.text


def test_a_mistake_leaves_an_earlier_report_alone(toy_run, toys, tmp_path):
    (tmp_path / "a.html").write_text(earlier := stamp_of("report"))
    with pytest.raises(ValueError, match="test data as well as negatives"):
        write_report(toy_run, tmp_path / "a.html", negatives=toys / "background" / "test")
    with pytest.raises(FileNotFoundError, match="does not exist"):
        write_report(toy_run, tmp_path / "nowhere" / "a.html")
    assert [path.read_text() for path in tmp_path.iterdir()] == [earlier]
