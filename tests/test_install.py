"""What a user gets from a wheel or a git URL, tried outside the checkout."""

import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.offline


def pip(*arguments):
    """Dependencies and the build backend are those already installed."""
    options = "--quiet", "--no-deps", "--no-index", "--no-build-isolation"
    subprocess.run([sys.executable, "-m", "pip", *arguments, *options], check=True)


@pytest.fixture
def repository(tmp_path):
    """A commit of the working tree, since building leaves files behind."""
    if not shutil.which("git"):
        pytest.skip("git is not on the PATH")
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info"))
    identity = "-c", "user.name=test", "-c", "user.email=test@example.com"
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "All"]):
        subprocess.run(["git", *command], cwd=source, check=True)
    return source


@pytest.mark.parametrize("origin", ["wheel", pytest.param("git", marks=pytest.mark.matrix)])
def test_it_installs_one_package_that_works(repository, tmp_path, origin):
    wanted, site = f"git+{repository.as_uri()}", tmp_path / "site"
    if origin == "wheel":
        pip("wheel", repository, "--wheel-dir", tmp_path)
        (wanted,) = tmp_path.glob("*.whl")
    pip("install", wanted, "--target", site)
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"bin", "dualpath"}

    def sources(package):
        return {path.relative_to(package) for path in package.rglob("*.py")}

    assert sources(site / "dualpath") == sources(ROOT / "dualpath")
    assert (site / "dualpath" / "py.typed").exists()
    example = (ROOT / "examples" / "packed_attention.py").read_text()
    job = f"import sys; sys.path.insert(0, {str(site)!r})\n{example}\nprint(dualpath.__file__)"
    done = subprocess.run([sys.executable, "-c", job], cwd=site, capture_output=True, text=True)
    assert str(site) in done.stdout, done.stderr
