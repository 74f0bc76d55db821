"""Runs a user's script."""

import runpy
import sys
import traceback
from pathlib import Path


def run_script(script: Path) -> None:
    """Runs it as `python script` would."""
    if not script.is_file():
        raise ValueError(f"script is {script}, which is not a file")
    before = sys.argv, sys.path
    sys.argv, sys.path = [str(script)], [str(script.parent), *sys.path]
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            raise ValueError(f"{script} exited with {stop.code!r}") from None
    except Exception as error:
        raise ValueError(f"{script} failed.\n{traceback.format_exc()}") from error
    finally:
        sys.argv, sys.path = before
