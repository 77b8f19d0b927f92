"""Sphinx's settings. The repository is the source folder, so links work there and on the site."""

project = "sharedparts"
root_doc = "docs/index"
include_patterns = ["README.md", "CONTRIBUTING.md", "docs/*.md", "notebooks/*.ipynb"]
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

default_role = "code"
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
nb_execution_mode = "off"  # The notebooks are stored with their outputs, and the tests run them.
# scikit-learn adds these methods, whose text links to its own manual.
added = [
    f"set_{name}_request" for name in ("fit", "predict", "predict_proba", "score", "transform")
]
autodoc_default_options = {"members": True, "exclude-members": ", ".join(added)}
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_use_ivar = True

html_theme = "furo"
html_title = project
html_show_copyright = False
