"""Sphinx's settings. The repository is the source folder, so links work there and on the site."""

import re
from importlib import metadata
from pathlib import Path

from docutils import nodes
from latex2mathml.converter import convert

project = "sharedparts"
version = release = metadata.version(project)
root_doc = "docs/index"
include_patterns = [
    "README.md",
    "CHANGELOG.md",
    "CONTRIBUTING.md",
    "docs/*.md",
    "notebooks/*.ipynb",
]
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx.ext.viewcode"]

default_role = "code"
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
myst_update_mathjax = False
nb_execution_mode = "off"  # The notebooks are stored with their outputs, and the tests run them.
# scikit-learn adds these methods, whose text links to its own manual.
added = [
    f"set_{name}_request" for name in ("fit", "predict", "predict_proba", "score", "transform")
]
autodoc_default_options = {"members": True, "exclude-members": ", ".join(added)}
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_use_ivar = True
napoleon_attr_annotations = False  # Attributes' types would spell out jaxtyping's internals.
strip_signature_backslash = True  # Without this, an attribute such as `centres_` loses its "_".

html_theme = "furo"
html_title = f"{project} {version}"
html_show_copyright = False
html_static_path = ["static"]
html_css_files = ["site.css"]
# Browsers typeset MathML themselves, so the site loads no MathJax and works without a network.
html_math_renderer = "mathml"


def to_mathml(latex, display):
    """Convert LaTeX to MathML, correcting the places where latex2mathml differs from TeX."""
    latex = re.sub(r"\\mathcal (\w)", r"\\mathcal{\1}", latex.replace("{aligned}", "{align*}"))
    mathml = convert(latex, display=display)
    # Capital Greek letters are upright. A semicolon, "is distributed as" and "log" need spacing.
    mathml = re.sub(r"<mi>(?=&#x003(9.|A.);)", '<mi mathvariant="normal">', mathml)
    mathml = re.sub(r"<m[io]>(~|&#x0007E;|&#x0223C;)</m[io]>", "<mo>&#x0223C;</mo>", mathml)
    mathml = mathml.replace("<mi>log</mi>", '<mo lspace="0.17em" rspace="0.17em">log</mo>')
    return mathml.replace("<mi>;</mi>", "<mo>;</mo>")


def write_inline_math(translator, node):
    """Write a formula within a sentence."""
    translator.body.append(f'<span class="math">{to_mathml(node.astext(), "inline")}</span>')
    raise nodes.SkipNode


def write_display_math(translator, node):
    """Write a displayed equation, with the number from its `tag` command at the right."""
    latex, *tags = re.split(r"\\tag\{(.*?)\}\s*$", node.astext())
    number = f'<span class="equation-number">({tags[0]})</span>' if tags else ""
    start = translator.starttag(node, "div", CLASS="math")
    translator.body.append(f"{start}<div>{to_mathml(latex, 'block')}</div>{number}</div>\n")
    raise nodes.SkipNode


def write_root_index(app, _):
    """Lead from the site's root to the manual's first page."""
    link = f"{root_doc}.html"
    page = f'<meta http-equiv="refresh" content="0; url={link}"><a href="{link}">The manual</a>'
    Path(app.outdir, "index.html").write_text(f"<!doctype html><title>{project}</title>{page}")


def setup(app):
    """Register the MathML renderer and the root's index."""
    app.connect("build-finished", write_root_index)
    app.add_html_math_renderer("mathml", (write_inline_math, None), (write_display_math, None))
