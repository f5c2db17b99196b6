"""The notebooks and the manual's examples run, and its tables say what the code does."""

import importlib.util
import re
import runpy
import shlex

import pytest
from checking import ROOT, output_of, start_python

from tfl2jax import cli, limits, options
from tfl2jax.passes import circle

PAGES = {path.name: path.read_text() for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}
RECIPES = "recipes.md"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Looks like the root of a clone, but may be written to."""
    (tmp_path / "notebooks").symlink_to(ROOT / "notebooks")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("page", sorted(x for x in PAGES.keys() - {RECIPES} if blocks(x, "python")))
@pytest.mark.usefixtures("oracle")
def test_examples(page, folder):
    assert_runs(folder, *blocks(page, "python"))


def assert_runs(folder, *parts):
    code = "\n".join([f"import os; os.chdir({str(folder)!r})", *parts])
    assert output_of(start_python(f"{code}\nprint('done')")).endswith("done\n")


def first_import(code):
    return re.match(r"\w+ (\w+)", code)[1]


@pytest.mark.parametrize("recipe", blocks(RECIPES, "python")[1:], ids=first_import)
def test_recipe(recipe, folder):
    if not importlib.util.find_spec(library := first_import(recipe)):
        pytest.skip(f"{library} is not installed")
    assert_runs(folder, blocks(RECIPES, "python")[0], recipe)


@pytest.mark.usefixtures("oracle", "folder")
def test_commands():
    for code in blocks("command-line.md", "python"):
        exec(code, {})
    lines = "".join(blocks("command-line.md", "sh")).splitlines()
    assert [cli.main(shlex.split(line, comments=True)[1:]) for line in lines] == [0] * len(lines)


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda p: p.stem)
@pytest.mark.usefixtures("oracle")
@pytest.mark.exhaustive
def test_notebook(path):
    pytest.importorskip("nbclient")
    code = """
        import os, sys, nbclient, nbformat
        os.chdir("notebooks")
        book = nbclient.execute(nbformat.read(sys.argv[1], 4))
        print("outputs:", sum(len(cell.get("outputs", ())) for cell in book.cells))
    """
    assert int(re.search(r"outputs: (\d+)", output_of(start_python(code, path)))[1]) >= 4


def test_the_table_of_ops_is_the_registrys():
    assert runpy.run_path(ROOT / "docs" / "op_table.py")["table"]() in PAGES["operators.md"]


def test_every_option_limit_and_float_op_is_listed():
    assert [key for key in options.KEYS if f"`{key}`" not in PAGES["backends.md"]] == []
    in_float = *circle.ALWAYS_IN_FLOAT, *circle.IN_FLOAT_ON_INT16, *circle.IN_FLOAT_IF_RESCALING
    assert set(in_float) <= set(re.findall(r"\w+", PAGES["circle.md"]))
    for count in (limits.OPS, limits.TENSORS, limits.SUBGRAPHS, limits.UNROLLED_ITERATIONS):
        assert f"{count:,}" in PAGES["limits.md"]


def test_links_lead_somewhere():
    for page, text in PAGES.items():
        folder = ROOT if page == "README.md" else ROOT / "docs"
        targets = re.findall(r"\]\((?!http)([^)#]+)", text)
        assert [target for target in targets if not (folder / target).exists()] == []
