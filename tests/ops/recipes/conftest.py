import pytest

from dualpath.ops.recipes import reuse
from tests.support.reuse import recording_copies


@pytest.fixture
def copies(monkeypatch):
    """The formats that weights were quantized to, and weak references to the results."""
    monkeypatch.setattr(reuse, "_step_was_captured", False)
    with recording_copies() as made:
        yield made
