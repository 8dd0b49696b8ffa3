"""Where the real engine runs in tests and benchmarks: KEYTURN_TEST_DEVICE=cuda puts it on a GPU."""

import os

DEVICE = os.environ.get("KEYTURN_TEST_DEVICE", "cpu")
ON_CUDA = DEVICE == "cuda"
# Of the two types that a GPU serves, this one is near enough to float32 to show small faults.
ENGINE = {"device": DEVICE, "dtype": "float16" if ON_CUDA else "float32"}
# Of log-probabilities. Tiny random models magnify rounding: an unprotected FP8 cache is up to 0.9
# off. Without attention they are 2 off.
TOLERANCES = {"fp8": 1.0, "bfloat16": 0.5, "float16": 0.05, "float32": 1e-3}
TOLERANCE = TOLERANCES[ENGINE["dtype"]]
