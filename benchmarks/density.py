"""What tens of thousands of tenants cost, and what parking and a shared prefix save.

Run as `make bench-density`, or with `crowd` or `smollm2` for one part. The last line is JSON.
"""

import sys

from benchmarks import crowd, revive
from benchmarks.timing import report

PARTS = {"crowd": crowd.measure, "smollm2": revive.measure}

if __name__ == "__main__":
    report({k: v for part in sys.argv[1:] or PARTS for k, v in PARTS[part]().items()})
