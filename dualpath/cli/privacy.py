"""Takes what is private out of a report."""

import contextlib
import getpass
import os
import platform
import re
import sys
import tempfile
from typing import Any

from dualpath.runtime import settings


def scrubbed(value: Any) -> Any:
    """A copy of JSON data whose messages hold no path, user name or host name."""
    folders = {os.path.expanduser("~"), os.getcwd(), tempfile.gettempdir(), sys.prefix, *sys.path}
    folders |= {str(x) for x in (settings.cache_directory(), settings.dump_directory()) if x}
    # A path ends at a space, unless it is one of these.
    spaced = sorted((x for x in map(str, folders) if " " in x), key=len, reverse=True)
    paths = re.compile("|".join([*(rf"\S*{re.escape(x)}\S*" for x in spaced), r"\S*/\S*"]))
    names = {platform.node(), platform.node().partition(".")[0]}
    with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
        names.add(getpass.getuser())
    words = sorted(map(re.escape, filter(None, names)), key=len, reverse=True)

    def scrub(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: scrub(each) for key, each in item.items()}
        if isinstance(item, (list, tuple)):
            return list(map(scrub, item))
        if not isinstance(item, str):
            return item
        item = paths.sub("<path>", item)
        # A single word is a name of ours, such as "triton", which a user may have too.
        for word in words if " " in item else ():
            item = re.sub(rf"\b{word}\b", "<name>", item)
        return item

    return scrub(value)
