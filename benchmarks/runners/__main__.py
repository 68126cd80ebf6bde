"""The entry point of a measured process; `benchmarks.launch` writes its request."""

import dataclasses
import importlib
import json
import sys
from pathlib import Path

request = json.loads(sys.argv[1])
module, _, function = request["runner"].partition(":")
runner = getattr(importlib.import_module(f"benchmarks.runners.{module}"), function)
results = [dataclasses.asdict(runner(**args)) for args in request["calls"]]
Path(request["reply"]).write_text(json.dumps(results))
