"""Sphinx's settings, for ``make doc``.

The source folder is the top of the repository, so that a relative link to a page, a README or an
example means the same in the site as on a code host.
"""

import re
from pathlib import Path

import gpuknn

project = "gpuknn"
author = "the gpuknn developers"
release = gpuknn.__version__

extensions = ["myst_parser", "numpydoc", "sphinx.ext.autodoc", "sphinx.ext.autosummary"]
root_doc = "doc/index"
include_patterns = ["README.md", "CHANGELOG.md", "benchmarks/README.md", "doc/**"]
exclude_patterns = [".*", "build", "doc/_templates"]
templates_path = [str(Path(__file__).with_name("_templates"))]  # autosummary needs it absolute

myst_heading_anchors = 3
default_role = "py:obj"
autodoc_typehints = "none"
numpydoc_show_class_members = False

html_theme = "furo"
html_title = f"gpuknn {release}"
html_show_copyright = False

# Autodoc reads a field's docstring from the source of the module that its class names.
for kind in (gpuknn.planning.Card, gpuknn.planning.NearestPlan):
    kind.__module__ = kind._module_source


def skip_member(app, what, name, member, skip, options):
    """Leave out scikit-learn's metadata routing, and what "Attributes" already describes."""
    return True if re.fullmatch(r"set_\w+_request|get_metadata_routing|\w+_", name) else None


def unlink(app, env, node, text):
    """Inherited docstrings cite scikit-learn's manual. Keep the words, with no link."""
    return text if node["reftype"] in ("ref", "term") else None


def setup(app):
    app.connect("autodoc-skip-member", skip_member)
    app.connect("missing-reference", unlink)
