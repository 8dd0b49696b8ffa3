"""20,000 tenants on one simulated appliance with a tiny model, beside one that has 200."""

import os
import random
import re
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

from keyturn.client.probing.crowd import Crowd
from tests.support.appliance import Appliance
from tests.support.models import tiny_model

FEW, MANY, REVIVED = 200, int(os.environ.get("TENANTS", 20_000)), 1000
CONTEXT = 64
# The device holds about 120 contexts and RAM 30, so that nearly every revive reads a file.
ENGINE = "max_context = 256\ncache_mib = 4\nmax_batch_tokens = 2080\n"


class Tenants:
    def __init__(self, appliance):
        os.environ["KEYTURN_HOME"] = str(appliance.home.path)
        self.appliance, self.crowd = appliance, Crowd(appliance.url, appliance.policy)
        self.guests, self.cold = [], []

    def grow(self, total):
        """Onboard, and park a context for each. Gives the seconds that each of the two took."""
        os.environ["KEYTURN_HOME"] = str(self.appliance.home.path)
        start, first = time.perf_counter(), len(self.guests)
        self.guests += self.crowd.join(total - first)
        onboarded = time.perf_counter()
        with ThreadPoolExecutor(48) as pool:
            for cached, logprobs in pool.map(self.ask, range(first, total)):
                assert cached == 0
                self.cold.append(logprobs)
        print(f"{total:,} tenants are parked", file=sys.stderr)
        return round(onboarded - start), round(time.perf_counter() - onboarded)

    def ask(self, tenant):
        prompt = random.Random(tenant).choices(range(128), k=CONTEXT + 1)
        ask = {"model": "tiny", "prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": 0}
        headers = {"authorization": f"Bearer {self.guests[tenant].token}"}
        answer = self.crowd.http.post("/v1/completions", json=ask, headers=headers)
        answer = answer.raise_for_status().json()
        (logprob,) = answer["choices"][0]["logprobs"]["token_logprobs"]
        return answer["usage"]["prompt_tokens_details"]["cached_tokens"], logprob

    def revive(self, tenant):
        """Its time, and whether it hit in full and gave the cold run's answer."""
        start = time.perf_counter()
        cached, logprob = self.ask(tenant)
        elapsed = time.perf_counter() - start
        return elapsed, cached == CONTEXT and abs(logprob - self.cold[tenant]) < 1e-3

    def memory(self):
        """Anonymous resident bytes of each process."""
        found = {}
        for part in ("gateway", "engine"):
            (pid,) = self.appliance.pids(part)
            children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
            for name, pids in ((part, [pid]), (f"{part}'s children", children)):
                statuses = "".join(Path(f"/proc/{each}/status").read_text() for each in pids)
                found[name] = 1024 * sum(map(int, re.findall(r"RssAnon:\s+(\d+)", statuses)))
        return {
            "gateway": found["gateway"] + found["gateway's children"],
            "server": found["engine"],
            "core": found["engine's children"],
        }

    def disk(self):
        home = self.appliance.home.path
        files = [path.stat().st_size for path in (home / "parked").glob("*/*")]
        return files, sum(path.stat().st_size for path in home.glob("**/appliance.db*"))


def measure():
    os.environ.update(KEYTURN_ALLOW_SIMULATED="1", no_proxy="127.0.0.1")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model = tiny_model(folder / "tiny")

        def start(name):
            appliance = stack.enter_context(closing(Appliance(folder / name, model, (), ENGINE)))
            appliance.set_table("parking", ram_mib=1)
            return Tenants(appliance.start())

        few, many = start("few"), start("many")
        few.grow(FEW), many.grow(FEW)
        before = many.memory()
        onboarding, parking = many.grow(MANY)
        grown = {
            part: (size - before[part]) // (MANY - FEW) for part, size in many.memory().items()
        }
        files, state = many.disk()

        # In turns, so that a busy moment slows both alike.
        chosen = random.Random(0).sample(range(MANY), REVIVED)
        turns = [(few.revive(turn % FEW), many.revive(t)) for turn, t in enumerate(chosen)]
        keys = {guest.key_file.keys.cache_key for guest in many.guests}

    times = [statistics.median(seconds for seconds, _ in side) for side in zip(*turns, strict=True)]
    errors = sum(not right for turn in turns for _, right in turn)
    assert not errors, f"{errors} revives missed, or differed from their cold runs"
    return {
        "crowd": {"keys": len(keys), "revived": len(chosen), "errors": errors},
        "seconds": {"onboarding": onboarding, "parking": parking},
        "idle_tenant_bytes": grown | {"all": sum(grown.values())},
        "disk": {"files": len(files), "file_bytes": max(files), "state_bytes_each": state // MANY},
        "revive_ms": {
            f"of_{FEW}": round(1000 * times[0], 2),
            f"of_{MANY}": round(1000 * times[1], 2),
            "ratio": round(times[1] / times[0], 3),
        },
    }
