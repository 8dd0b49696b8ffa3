"""schemathesis holds the appliance, with the real engine, to docs/openapi.yaml."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from keyturn.client import operator, usage
from keyturn.protocol.backup import BackupArguments
from tests.support import openapi
from tests.support.customers import Customer

pytestmark = [pytest.mark.engine, pytest.mark.long]

NOT_CHECKED = [
    "positive_data_acceptance",  # a schema cannot say what is signed, or fits the context
    "unsupported_method",  # which gets a 404 that names the alternative, and no 405
]


@pytest.mark.timeout(1800)
def test_schemathesis_finds_no_fault(served, monkeypatch, tmp_path):
    customer, engines = Customer(served, monkeypatch), served.pids("engine")
    with operator.Console(served.url, served.policy) as console:
        tokens = {
            "token": customer.token,
            "owner": customer.token_for(None, owner=True),
            "order": console.sign("backup", BackupArguments()),
            "metrics": usage.metrics_token(3600),
        }
    (tmp_path / "schemathesis.toml").write_text(
        "[checks.negative_data_rejection]\nexpected-statuses = [400, 401, 404, 413]\n"
        + "".join(f'[auth.openapi.{name}]\nbearer = "{text}"\n' for name, text in tokens.items())
    )
    done = subprocess.run(
        [
            *(Path(sys.executable).with_name("schemathesis"), "run", openapi.FILE),
            *("--url", served.url, "--tls-verify", "false", "--max-redirects", "0"),
            *("--checks", "all", "--exclude-checks", ",".join(NOT_CHECKED)),
            *("--phases", "coverage,fuzzing", "--max-examples", "50", "--seed", "1"),
            *("--suppress-health-check", "all", "--no-shrink", "--request-timeout", "120"),
        ],
        env=os.environ | {"SCHEMATHESIS_HOOKS": str(Path(__file__).with_name("openapi_hooks.py"))},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    requests, failed, *_ = customer.used()
    assert requests - failed > 50 and served.pids("engine") == engines
