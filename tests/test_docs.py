"""The documentation's examples run, and its tables are those of the recorded results."""

import re

import pytest

from benchmarks import report
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    f"{page.name}-{i}": code
    for page in PAGES
    for i, code in enumerate(re.findall(r"```python\n(import .*?)```", page.read_text(), re.DOTALL))
} | {script.name: script.read_text() for script in (ROOT / "examples").glob("*.py")}


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name):
    exec(compile(EXAMPLES[name], name, "exec"), {})


@pytest.mark.parametrize("page", report.PAGES, ids=lambda page: page.name)
def test_generated_tables_are_current(page):
    text = page.read_text()
    assert "<!-- generated" in text
    assert report.refreshed(text) == text, "run python -m benchmarks.report"
