"""Applies the patches named in KEYTURN_TEST_PATCHES to the appliance's processes, as they start.

This is how tests inject faults and switch defences off, with no such switch in the product.
"""

import os
import sys
from importlib import import_module
from pathlib import Path

if names := os.environ.get("KEYTURN_TEST_PATCHES"):
    process = None
    for part in ("attester", "engine", "gateway"):
        process = part if f"keyturn.{part}" in sys.orig_argv else process
    if process:
        os.environ["KEYTURN_TEST_PART"] = process
    elif "--multiprocessing-fork" in sys.orig_argv:  # the engine's core, where it is spawned
        process = os.environ["KEYTURN_TEST_PART"]
    try:
        for name in names.split(","):
            module, _, patch = name.rpartition(".")
            getattr(import_module(module or "patches"), patch)(
                process, Path(os.environ["KEYTURN_HOME"]).parent
            )
    except Exception as error:  # Python would only print it, and run on unpatched
        raise SystemExit(f"patch failed: {error!r}") from error
