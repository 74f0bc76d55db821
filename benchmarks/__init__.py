"""Speed measurements. Run them from a clone, as `python -m benchmarks.attention`."""

import json
from pathlib import Path
from typing import Any

WORKLOADS: dict[str, Any] = json.loads(Path(__file__).with_name("workloads.json").read_text())
