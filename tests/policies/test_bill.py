import gzip
import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keyturn import cli
from keyturn.errors import InputError
from keyturn.traces import jsonl, lines, mooncake, ragpulse, synthetic
from keyturn_policies.bill.replay import Terms, replay
from keyturn_policies.bill.report import GROUPS, price
from keyturn_policies.bill.trace import Request, Trace
from keyturn_policies.sharing import is_sponsor

DAY = 86_400
TRACE = Path("trace.jsonl")
MIB_BLOCKS = ("--bytes-per-token", 8192)
GOOD = '{"time": 0, "tenant": "a", "blocks": [1], "eligible": 1}\n'

traces = st.lists(
    st.builds(
        Request,
        st.integers(0, 30),
        st.sampled_from("abcd"),
        st.lists(st.sampled_from([0, 1, "x"]), max_size=4),
        st.integers(0, 5),
    ),
    min_size=1,
    max_size=25,
)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def keyturn_sharing(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["keyturn", "sharing", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        output = capsys.readouterr()
        assert ended.value.code == status, output
        return output.err if status else output.out

    return keyturn_sharing


@pytest.fixture
def bill(run):
    def of(requests, *options):
        with TRACE.open("w") as file:
            jsonl.write((Request(*each) for each in requests), file)
        return json.loads(run("bill", TRACE, "--json", *options))

    return of


@pytest.fixture
def public():
    folder = Path(__file__).parents[3] / "shared" / "traces"
    if not folder.is_dir():
        pytest.skip("the public traces are not in ../shared/traces")
    return folder


def rates(entries):
    return {name: entry["all"] for name, entry in entries.items()}


def crowd(tenants, gap=1):
    """Each sends the same three eligible blocks, and a fourth that is the same but not eligible."""
    return [(place * gap, f"t{place}", [1, 2, 3, 4], 3) for place in range(tenants)]


def write_lines(path, *records):
    Path(path).write_text("".join(f"{json.dumps(each)}\n" for each in records))


@given(traces, st.integers(1, 40), st.sampled_from(["private", "share-all"]))
def test_hits_are_the_longest_prefix_sent_within_the_retention(requests, keep, policy):
    expected, past = Counter(), []
    for request in sorted(requests, key=lambda each: each.time):
        warm = [
            each.blocks
            for each in past
            if request.time - each.time < keep
            and (policy == "share-all" or each.tenant == request.tenant)
        ]
        for end in range(1, len(request.blocks) + 1):
            expected[request.tenant] += any(each[:end] == request.blocks[:end] for each in warm)
        past.append(request)
    trace = Trace(requests)
    outcome = replay(trace, Terms(policy, keep=keep))
    assert outcome.hit == [expected[tenant] for tenant in trace.tenants]


@given(traces, st.sampled_from([0, 0.5, 1]), st.integers(0, 3))
def test_with_no_limits_more_sharing_costs_no_tenant_a_hit(requests, q, catalogue):
    trace = Trace(requests)
    # A catalogue is warm from the start, so it can beat share-all.
    for published, policies in [
        (0, "private pool share-all"),
        (catalogue, "private catalogue pool"),
    ]:
        hits = [replay(trace, Terms(each, q, catalogue=published)).hit for each in policies.split()]
        assert all(list(each) == sorted(each) for each in zip(*hits, strict=True))


def test_the_pool_serves_eligible_blocks_after_two_sponsors_and_holds_them_once(bill):
    entries = bill(crowd(10), "--q", 1)
    assert rates(entries) == {"private": 0, "pool": 8 * 3 / 40, "share-all": 9 / 10}
    peaks = [entry["memory"]["peak"] for entry in entries.values()]
    assert [peak["blocks"] for peak in peaks] == [40, 2 * 4 + 8 + 3, 4]
    assert peaks[0]["bytes"] == 40 * 128 * 31_104
    assert entries["private"]["memory"]["all"]["blocks"] == 4 * 5.5
    assert entries["pool"]["memory"]["shared"]["blocks"] == 3 * 9 / 10


def test_the_seed_tosses_the_real_coin_and_further_seeds_give_the_spread(bill):
    found = []
    for seed in range(3):
        sponsors = [n for n in range(100) if is_sponsor(f"{seed}:t{n}".encode(), 0.1)]
        pool = bill(crowd(100), "--q", 0.1, "--seed", seed)["pool"]
        assert (pool["sponsors"], pool["all"]) == (len(sponsors), (99 - sponsors[1]) * 3 / 400)
        found.append(pool["all"])
    spread = bill(crowd(100), "--q", 0.1, "--seeds", 3)["pool"]["over_seeds"]["all"]
    assert list(spread.values()) == sorted(found) and spread["min"] < spread["max"]


def test_tenants_rank_by_requests_and_rates_weigh_blocks(bill):
    requests = [(0, n, [n] * (30 - n), 0) for n in range(1, 21) for _ in range(n)]
    private = bill(requests)["private"]
    for group, most in zip(GROUPS, (20, 10, 2), strict=True):
        sizes = range(1, most + 1)
        hit, sent = (sum((n - cold) * (30 - n) for n in sizes) for cold in (1, 0))
        assert private[group] == hit / sent
    assert [tenth["most_requests"] for tenth in private["by_tenth"]] == list(range(2, 21, 2))


def test_ties_in_rank_follow_neither_the_files_order_nor_the_ids():
    requests = [Request(*each) for each in crowd(10)]
    tenants = Trace(requests).tenants
    assert tenants == Trace(each._replace(time=0) for each in reversed(requests)).tenants
    assert tenants != sorted(tenants)


@pytest.mark.parametrize(("blocks", "rate"), [([], 0), (["x", 2**80, 0.5], 0.5)])
def test_a_lone_tenant_is_every_group(bill, blocks, rate):
    entries = bill([(5, 7, blocks, 99), (-1.5, "7", blocks, 99)], "--q", 1)
    assert {entry[group] for entry in entries.values() for group in GROUPS} == {rate}


@pytest.mark.parametrize(
    ("options", "hits"),
    [
        ((), 8 * 3),
        (("--keep", "1s"), 8 * 3),
        (("--lease", "1d"), 0),
        (("--reboot", "5d"), 6 * 3),
        (("--pool-mib", 2, *MIB_BLOCKS), 8 * 2),
        (("--sponsor-tokens", 128), 1 + 2 + 6 * 3),
        (("--catalogue-tokens", 256), 2 * 2 + 8 * 3),
    ],
)
def test_what_bounds_the_pool(bill, options, hits):
    assert bill(crowd(10, gap=DAY), "--q", 1, *options)["pool"]["all"] == hits / 40


def test_a_cap_keeps_a_flood_from_flushing_a_quiet_tenant(bill):
    flood = [(1, "loud", [n, n], 0) for n in range(10, 20)]
    requests = [(0, "quiet", [1, 2], 0), *flood, (2, "quiet", [1, 2], 0)]
    budget = ("--parking-mib", 6, *MIB_BLOCKS)
    flushed = bill(requests, *budget)["private"]
    assert (flushed["smallest_half"], flushed["memory"]["peak"]["bytes"]) == (0, 6 << 20)
    assert bill(requests, *budget, "--tenant-mib", 4)["private"]["smallest_half"] == 0.5


def test_the_warm_up_fills_caches_uncounted_and_a_reboot_empties_them(bill):
    daily = [(day * DAY, "a", [1], 0) for day in range(4)]
    assert bill(daily)["private"]["all"] == 3 / 4
    assert bill(daily, "--warm-up", "1d")["private"]["all"] == 1
    assert bill(daily, "--reboot", "2d")["private"]["all"] == 2 / 4


def test_each_line_of_a_sweep_is_that_of_a_run_alone(bill, run):
    requests, options = crowd(10, gap=7200), ("--q", 1, "--q", 0, "--keep", "7d", "--keep", "1h")
    swept = bill(requests, *options)
    assert len(swept) == 8 and swept.items() >= bill(requests, "--q", 1).items()
    assert swept["pool q=0.0 keep=1h"] == bill(requests, "--q", 0, "--keep", "1h")["pool"]
    assert (swept["share-all"]["all"], swept["share-all keep=1h"]["all"]) == (0.9, 0)
    table = run("bill", TRACE, *options, "--seeds", 2, "--plot", "bill.svg")
    assert "60.0% to 60.0%" in table and "Sponsors at q = 1.0: 10." in table
    assert all(name in table and name in Path("bill.svg").read_text() for name in swept)


def test_gzip_bom_crlf_blank_lines_and_other_fields_change_nothing(bill, run):
    clean = bill(crowd(5))
    text = TRACE.read_text().replace("}\n", ', "note": null}\r\n\r\n')
    Path("TRACE.GZ").write_bytes(gzip.compress(text.encode("utf-8-sig")))
    assert json.loads(run("bill", "TRACE.GZ", "--json")) == clean


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\n", "is empty"),
        (GOOD + "\n{", "line 3: Invalid JSON"),
        (GOOD + "[" * 10_000, "line 2: Invalid JSON"),
        (GOOD + GOOD.replace("0", "NaN"), "line 2: time"),
        (GOOD.replace("[1]", "[1, true]"), "line 1: blocks.1: should be a number or a string"),
        (GOOD.replace('"a"', "null"), "line 1: tenant"),
        (GOOD.replace("1}", "-1}"), "line 1: eligible"),
        ('{"timestamp": 0, "hash_ids": [1]}', "keyturn sharing convert"),
        (" " * lines.MAX_LINE_LENGTH, "longer than 1 MiB"),
    ],
    ids=range(9),
)
def test_a_bad_trace_is_refused_with_its_cause(run, text, cause):
    TRACE.write_text(text)
    assert cause in run("bill", TRACE, status=2)


def test_unreadable_files_and_bad_options_are_refused(run, monkeypatch):
    TRACE.write_text(GOOD * 3)
    Path("cut.gz").write_bytes(gzip.compress(GOOD.encode())[:-9])
    Path("wide").write_text(GOOD, "utf-16")
    for arguments, cause in [
        (["missing"], "cannot read missing"),
        (["."], "keyturn sharing convert"),
        (["cut.gz"], "not a whole gzip file"),
        (["wide"], "UTF-8"),
        ([TRACE, "--q", "nan"], "from 0 to 1"),
        ([TRACE, "--keep", "7"], "no duration"),
        ([TRACE, "--warm-up", "1s"], "longer than the trace"),
        ([TRACE, "--plot", "bill.txt"], ".svg"),
    ]:
        assert cause in run("bill", *arguments, status=2)
    monkeypatch.setattr(jsonl, "MAX_BLOCKS", 2)
    assert "more than 2 blocks" in run("bill", TRACE, status=2)
    monkeypatch.setattr(lines, "MAX_LINES", 1)
    assert "more than 1 lines" in run("bill", TRACE, status=2)


@given(st.integers(0, len(GOOD)), st.integers(0, 8), st.binary(max_size=6))
def test_a_damaged_line_is_billed_or_refused(tmp_path_factory, start, length, damage):
    path = tmp_path_factory.getbasetemp() / "damaged.jsonl"
    path.write_bytes((GOOD + GOOD[:start]).encode() + damage + GOOD[start + length :].encode())
    try:
        trace = Trace(jsonl.read(path))
    except InputError as error:
        assert path.name in str(error)
    else:
        assert price(trace, Terms("pool"), 1)["all"] in (0, 0.5)


def test_the_bill_needs_no_heavy_package(tmp_path):
    (tmp_path / TRACE).write_text(GOOD)
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['numpy', 'scipy', 'torch', 'matplotlib']));"
        "from keyturn.cli import main; main()"
    )
    command = [sys.executable, "-c", code, "sharing", "bill", tmp_path / TRACE]
    assert b"share-all" in subprocess.check_output(command)


def test_ragpulse_chunks_are_recut_into_whole_blocks(run):
    sizes = [{1: 200}, {2: 100, 3: 100}, {4: 0}, {5: 90}, {6: 1}]
    for (name, column), chunks in zip(ragpulse.TABLES.items(), sizes, strict=True):
        write_lines(f"{name}.jsonl", *({column: n, "token_length": chunks[n]} for n in chunks))
    assert "no 0_trace.jsonl" in run("convert", "ragpulse", ".", status=2)

    def ask(*passages):
        rest = {"sys_prompt": [1], "history": [4], "web_search": [], "user_input": [5]}
        prompts = (rest | {"passages_ids": [each]} for each in passages)
        line = {"timestamp": "8", "session_id": "s"}
        write_lines("0_trace.jsonl", *(line | {"hash_ids": prompt} for prompt in prompts))

    ask(2, 3, 2)
    for options, eligible in [((), 1), (["--passages"], 2)]:
        TRACE.write_text(run("convert", "ragpulse", ".", *options))
        expected = [(8, "s", blocks, eligible) for blocks in ([0, 1, 2], [0, 3, 4], [0, 1, 2])]
        assert list(jsonl.read(TRACE)) == expected
    ask(9)
    assert "chunk 9" in run("convert", "ragpulse", ".", status=2)


def test_mooncake_conversations_go_whole_to_tenants_by_share(run):
    line = {"timestamp": 1500, "input_length": 1200}
    write_lines("chat", *(line | {"hash_ids": [0, 1 + n % 200, 900 + n]} for n in range(400)))
    Path("shares").write_text("model,client,share\nm,big,0.9\nm,small,0.1\nother,third,1\n")
    Path("saved").write_text("Model;Client;Share\r\n m ;big;0.9\r\n \r\nm;small;0.1", "utf-16")
    assert mooncake.read_shares(Path("saved"), "m") == {"big": 0.9, "small": 0.1}
    command = ("convert", "mooncake", "chat", "--shares", "shares")
    assert "its models: m, other" in run(*command, status=2)
    TRACE.write_text(run(*command, "--model", "m"))
    assert TRACE.read_text() != run(*command, "--model", "m", "--seed", 1)
    requests = list(jsonl.read(TRACE))
    assert requests[0]._replace(tenant="") == (1.5, "", [*range(8), 3600], 4)
    tenants = [each.tenant for each in requests]
    assert tenants[:200] == tenants[200:] and set(tenants) == {"big", "small"}
    assert 340 < tenants.count("big") < 380
    Path("shares").write_text("model,client,share\nm,big,most\n")
    assert "line 2: share" in run(*command, status=2)


def test_the_synthetic_workload_has_its_stated_shape(run):
    TRACE.write_text(run("convert", "synthetic", "--tenants", 400, "--days", 4, "--seed", 3))
    requests = list(jsonl.read(TRACE))
    assert requests == list(synthetic.generate(400, 4, seed=3))
    sizes = sorted(Counter(each.tenant for each in requests).values())
    assert 3 <= sizes[-200] <= 5 and sizes[-1] > 100
    assert len({each.blocks[15] for each in requests}) == len(requests)
    prompts = {(each.tenant, each.blocks[0]) for each in requests}
    templated = sum(first < synthetic.TEMPLATES * 15 for _, first in prompts)
    assert len(prompts) == len(sizes) and 0.63 < templated / len(sizes) < 0.77


def test_ragpulse_gives_its_known_reuse(public):
    """Counted by chunk, it is 11.7% and 31.5%. Whole blocks leave out each prompt's odd end."""
    trace = Trace(ragpulse.convert(public / "ragpulse"))
    assert (len(trace.requests), len(trace.tenants)) == (7106, 3990)
    for policy, reuse in [("private", 0.117), ("share-all", 0.315)]:
        assert replay(trace, Terms(policy)).rate(slice(None)) == pytest.approx(reuse, abs=0.01)


def test_mooncake_gives_its_known_reuse(public):
    shares = mooncake.read_shares(public / "servegen" / "client_totals.csv", "m-large")
    trace = Trace(mooncake.convert(public / "mooncake" / "synthetic_trace.jsonl.gz", shares, 4, 0))
    assert replay(trace, Terms("share-all")).rate(slice(None)) == pytest.approx(0.651, abs=0.005)
