"""The documentation's examples run, and its tables are those of the recorded results."""

import re
import runpy

import pytest

from benchmarks import report
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    f"{page.name}-{i}": code
    for page in PAGES
    for i, code in enumerate(re.findall(r"```python\n(import .*?)```", page.read_text(), re.DOTALL))
}
# These need arguments or several processes, and have tests of their own.
ELSEWHERE = {
    "context_parallel.py",
    "finetune_pretrained.py",
    "serve.py",
    "train_llama.py",
    "train_recipes.py",
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name):
    exec(compile(EXAMPLES[name], name, "exec"), {})


@pytest.mark.parametrize(
    "name", sorted({x.name for x in ROOT.glob("examples/[!_]*.py")} - ELSEWHERE)
)
def test_script(name, capsys):
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    assert capsys.readouterr().out


def test_the_other_scripts_have_tests():
    assert all((ROOT / "tests" / "examples" / f"test_{name}").exists() for name in ELSEWHERE)


@pytest.mark.parametrize("page", report.PAGES, ids=lambda page: page.name)
def test_generated_tables_are_current(page):
    text = page.read_text()
    assert "<!-- generated" in text
    assert report.refreshed(text) == text, "run python -m benchmarks.report"
