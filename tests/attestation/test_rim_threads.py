"""Agents and clients verify in several threads, which meet at late imports."""

import subprocess
import sys

SCRIPT = """
import sys, threading, time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from keyturn_attestation.verify import rim

half_imported = threading.Event()


class Pause:
    def find_spec(self, name, *_):
        if name == "signxml.signer":
            import signxml.algorithms

            half_imported.set()
            time.sleep(0.2)


sys.meta_path.insert(0, Pause())
work = rim._signed_element, b"", SimpleNamespace(not_valid_before_utc=None)
with ThreadPoolExecutor() as pool:
    first = pool.submit(*work)
    assert half_imported.wait(30)
    print(*(type(each.exception()).__name__ for each in (first, pool.submit(*work))))
"""


def test_a_thread_waits_for_another_that_is_importing():
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True
    )
    assert done.stdout.split() == ["InvalidEvidence"] * 2
