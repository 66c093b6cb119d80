"""Sphinx's settings for `make docs`.

The source folder is the repository's root, so a relative link means the same on the site as in the
repository. A linked file that is not a page is copied into the site.
"""

from docutils import nodes
from docutils.utils.math.latex2mathml import tex2mathml
from sphinx.application import Sphinx
from sphinx.writers.html5 import HTML5Translator

from cba_lightning import __version__

project = "cba-lightning"
release = __version__

extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx.ext.viewcode"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md", "docs/*.ipynb"]
exclude_patterns = [".*", "build", "runs"]  # These folders are large, and need not be searched.

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 4
nb_execution_mode = "off"  # The notebook holds its outputs, and a test executes it.
nb_merge_streams = True
nb_output_stderr = "remove"  # These are the lines that tell of each run's progress.
highlight_language = "text"
smartquotes = False  # Readers copy quoted values into commands.

default_role = "code"  # Docstrings put code in single backticks.
napoleon_use_ivar = True
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
maximum_signature_line_length = 130
python_use_unqualified_type_names = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"{project} {release}"
html_math_renderer = "mathml"
html_static_path = ["site.css"]
html_css_files = ["site.css"]
templates_path = ["templates"]
html_additional_pages = {"index": "home.html"}
html_copy_source = False
html_show_copyright = False
html_show_search_summary = False  # A page that is opened from disk may not fetch the excerpts.

NAVIGATION = {
    "Tutorial": "tutorial notebook cba",
    "Guides": "running own-data pretrained keep-learning extending prompts readouts sweeps report "
    "outputs lightning wandb",
    "Reference": "methods data streams protocols metrics results settings api contract reference "
    "glossary",
    "Results": "common measured performance",
    "Project": "../CHANGELOG development",
}


def add_navigation(app: Sphinx, page: str, source: list[str]) -> None:
    """Sphinx takes the navigation from the home page, but it would clutter the README itself."""
    if page == root_doc:
        for caption, names in NAVIGATION.items():
            entries = "\n".join(f"docs/{name}" for name in names.split())
            source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{entries}\n```\n"


def write_formula(writer: HTML5Translator, node: nodes.math | nodes.math_block) -> None:
    """Browsers draw MathML themselves, whereas Sphinx's default loads MathJax from another host."""
    writer.body.append(tex2mathml(node.astext(), as_block=isinstance(node, nodes.math_block)))
    raise nodes.SkipNode


def setup(app: Sphinx) -> None:
    app.connect("source-read", add_navigation)
    app.add_html_math_renderer("mathml", (write_formula, None), (write_formula, None))
