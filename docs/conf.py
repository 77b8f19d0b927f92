"""Sphinx's settings. The repository is the source folder, so links work there and on the site."""

project = "sharedparts"
root_doc = "docs/index"
include_patterns = ["README.md", "CONTRIBUTING.md", "docs/*.md", "notebooks/*.ipynb"]
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

default_role = "code"
myst_heading_anchors = 3
nb_execution_mode = "off"  # The notebooks are stored with their outputs, and the tests run them.
autodoc_default_options = {"members": True}
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_use_ivar = True

html_theme = "furo"
html_title = project
html_show_copyright = False
