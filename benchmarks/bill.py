"""What partitioning costs the smallest tenants: every figure in docs/bill.md, and its plot.

Run as `make bench-bill`. The last line is JSON. The public traces are read from ../shared/traces,
or from the folder given as an argument, and left out if it is missing.
"""

import resource
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from benchmarks.timing import report
from keyturn.cli.bill import MOONLIGHT_BYTES_PER_TOKEN
from keyturn.cli.common import DAY
from keyturn.plots import drawing
from keyturn.traces import jsonl, mooncake, ragpulse, synthetic, views
from keyturn_policies.bill.replay import Terms
from keyturn_policies.bill.report import GROUPS, price
from keyturn_policies.bill.trace import Trace
from keyturn_policies.sharing import ITEM_TOKENS, WEEK, PoolRules

ROOT = Path(__file__).parents[1]
PLOT = ROOT / "docs" / "plots" / "bill.svg"
POLICIES = ("private", "pool", "share-all")


def blocks(gib):
    return (gib << 30) // (ITEM_TOKENS * MOONLIGHT_BYTES_PER_TOKEN)


UNLIMITED = Terms(warm_up=WEEK)
BUDGETS = replace(
    UNLIMITED,
    parking=blocks(1024),
    per_tenant=blocks(64),
    pool=PoolRules(budget=blocks(10), per_sponsor=4096 // ITEM_TOKENS),
)
REBOOTS = replace(BUDGETS, reboot=WEEK)
SYNTHETIC = {
    "unlimited": (UNLIMITED, POLICIES),
    "q 0.1": (replace(UNLIMITED, q=0.1), ["pool"]),
    "kept 1h": (replace(UNLIMITED, keep=3600), POLICIES),
    "budgets": (BUDGETS, POLICIES),
    "reboots": (REBOOTS, POLICIES),
    "lease 1d": (replace(REBOOTS, pool=replace(REBOOTS.pool, lease=DAY)), ["pool"]),
    "cap 256 MiB": (replace(REBOOTS, per_tenant=blocks(1) // 4), POLICIES),
    "catalogue": (replace(REBOOTS, catalogue=blocks(10)), ["catalogue"]),
}


def bill(title, trace, terms, policies=POLICIES, seeds=1):
    print(f"replaying {title}", file=sys.stderr)
    return {
        policy: price(trace, replace(terms, policy=policy), MOONLIGHT_BYTES_PER_TOKEN, seeds)
        for policy in policies
    }


def figures(entry):
    shown = {group: round(100 * entry[group], 1) for group in GROUPS}
    if spread := entry.get("over_seeds"):
        for group in GROUPS:
            shown[f"{group}_range"] = [round(100 * spread[group][end], 1) for end in ("min", "max")]
    return shown | {"peak_gb": round(entry["memory"]["peak"]["bytes"] / 1e9)}


def synthetic_bills():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "trace.jsonl"
        with path.open("w") as file:
            jsonl.write(synthetic.generate(tenants=20_000, days=14, seed=0), file)
        start = time.process_time()
        trace = Trace(jsonl.read(path))
    read = time.process_time()
    bills, cost = {}, {}
    for title, (terms, policies) in SYNTHETIC.items():
        bills[title] = bill(title, trace, terms, policies)
        cost = cost or {
            "requests": len(trace.requests),
            "tenants": len(trace.tenants),
            "read_s": round(read - start),
            "three_replays_s": round(time.process_time() - read),
            "peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10,
        }
    bills["5 seeds"] = bill("5 seeds", trace, REBOOTS, ["pool"], seeds=5)
    return bills, cost


def public_bills(folder):
    shares = mooncake.read_shares(folder / "servegen" / "client_totals.csv", "m-large")
    chats = folder / "mooncake" / "conversation_trace.jsonl.gz"
    traces = {
        "ragpulse": ragpulse.convert(folder / "ragpulse"),
        "ragpulse passages": ragpulse.convert(folder / "ragpulse", passages=True),
        "mooncake": mooncake.convert(chats, shares, eligible=4, seed=0),
    }
    return {title: bill(title, Trace(each), Terms(), seeds=20) for title, each in traces.items()}


def plot(bills):
    titles = {"unlimited": "Unlimited capacity", "reboots": "1 TiB of parking, weekly reboots"}
    with drawing(PLOT, (8, 3.2)) as figure:
        for axes, (name, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
            views.draw_rates(axes, bills[name])
            axes.set_title(title)
            axes.legend(loc="lower right", frameon=False)


def main(folder=ROOT.parent / "shared" / "traces"):
    bills, cost = synthetic_bills()
    plot(bills)
    if Path(folder).is_dir():
        bills |= public_bills(Path(folder))
    else:
        print(f"there are no public traces in {folder}", file=sys.stderr)
    results = {
        f"{title}: {policy}": figures(entry)
        for title, entries in bills.items()
        for policy, entry in entries.items()
    }
    report(results | {"cost": cost})


if __name__ == "__main__":
    main(*sys.argv[1:])
