"""How long verifying takes, and how long a crowd waits for evidence.

Run as `make bench-attest`. The last line is JSON.
"""

import asyncio
import os
import resource
import ssl
import sys
import tempfile
import time
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from subprocess import PIPE, Popen

from benchmarks.timing import medians_ms, report
from keyturn.client.verification import attest, load_policy, verify_saved
from keyturn_attestation import merkle
from keyturn_attestation.evidence import (
    AnyEvidence,
    Challenge,
    GpuEvidence,
    SnpEvidence,
    TdxEvidence,
)
from keyturn_attestation.roots import amd_authorities, vendor_roots
from keyturn_attestation.verify import azure, nvidia, snp, tdx
from keyturn_attestation.verify.certificates import read_certificates
from tests.support.appliance import Appliance
from tests.support.models import placeholder_model

VECTORS = Path(__file__).parents[2] / "shared" / "vectors"
UV = Path(__file__).parents[1] / ".tools" / "bin" / "uv"
PEER = "nv-local-gpu-verifier==2.7.3"
CROWD = 1000
MEMORIES = {
    value
    for name, module in sys.modules.items()
    if name.startswith("keyturn_attestation.verify")
    for value in vars(module).values()
    if hasattr(value, "cache_clear")
}


def forget():
    """Drop all that the verifiers remember of signatures they have checked."""
    for memory in MEMORIES:
        memory.cache_clear()


def first_and_again(actions, rounds=40):
    """Each on evidence that the process has not seen, and on that of an appliance it knows."""
    first = {name: lambda act=act: (forget(), act()) for name, act in actions.items()}
    return medians_ms(first, rounds), medians_ms(actions, rounds)


def simulated(appliance):
    policy = load_policy(appliance.policy)
    saved = appliance.http.post("/v1/evidence", content=challenge_body(os.urandom(32))).content

    def offline():
        evidence = AnyEvidence.model_validate_json(saved).current
        assert verify_saved(evidence, policy, datetime.now(UTC)).accepted

    return {"offline": offline, "over_tls": lambda: attest(appliance.url, lambda: policy)}


def read(name):
    return (VECTORS / name).read_bytes()


def passing(verifier, evidence, at):
    def check():
        checks, claims = verifier.verify(evidence, None, vendor_roots(), at)
        # The RIMs' OCSP answers are two months newer, but their signatures are checked first.
        faults = [c for c in checks if c.passed is False and "not yet valid" not in c.detail]
        assert claims and not faults, faults

    return check


def h100(answers):
    gpu = GpuEvidence(
        report=read("nvidia/h100-550/report.bin"),
        chain=read_certificates(read("nvidia/h100-550/chain.pem")),
        driver_rim=read("nvidia/h100-550/driver-rim.xml"),
        vbios_rim=read("nvidia/h100-550/vbios-rim.xml"),
        ocsp=[path.read_bytes() for path in answers],
    )
    return passing(nvidia, gpu, datetime(2025, 8, 21, 12, tzinfo=UTC))


def recorded():
    """An H100 with each kind of CPU. No one moment suits all the files, so each has its own."""
    crl, july = read("snp/crl/milan.der"), datetime(2026, 7, 1, tzinfo=UTC)
    chain = snp.complete_chain([read("snp/milan-v2/vcek.der")], amd_authorities())
    bare = SnpEvidence(report=read("snp/milan-v2/report.bin"), chain=chain, crl=crl)
    wrapped = azure.from_trustee(read("tpm/azure-snp-vtpm.json")).model_copy(update={"crl": crl})
    quote = TdxEvidence(
        quote=read("tdx/v4-ccel/quote.bin"),
        collateral=read("tdx/v4-ccel/collateral.json").decode(),
        event_log=read("tdx/v4-ccel/ccel.bin"),
    )
    gpu = h100((VECTORS / "nvidia/ocsp").iterdir())
    cpus = {
        "snp": passing(snp, bare, july),
        "azure": passing(azure, wrapped, july),
        "tdx": passing(tdx, quote, datetime(2025, 11, 1, tzinfo=UTC)),
    }
    return {f"h100_{name}": lambda cpu=cpu: (gpu(), cpu()) for name, cpu in cpus.items()}


def beside_nvidia(scratch):
    """The H100 alone, without OCSP. The peer writes a log where it runs."""
    script, files = Path(__file__).with_name("nvidia_peer.py"), VECTORS / "nvidia/h100-550"
    environment = ["--isolated", "--no-project", "--python", sys.executable, "--with", PEER]
    command = [UV, "run", "--quiet", *environment, "python", "-I", script, files]
    with Popen(command, stdin=PIPE, stdout=PIPE, bufsize=0, cwd=scratch) as peer:

        def theirs():
            peer.stdin.write(b"\n")
            assert peer.stdout.readline() == b"accepted\n"

        ours = h100(answers=[])
        turns = {"keyturn_first": lambda: (forget(), ours()), "keyturn_again": ours}
        return medians_ms({"nvidia": theirs} | turns, 40)


def challenge_body(challenge):
    return Challenge(challenge=challenge).model_dump_json().encode()


def crowd(appliance):
    """Each challenge comes on a TLS connection of its own, and all set out at once."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_ecdh_curve("X25519")  # as in stock OpenSSL; the crowd shares the appliance's cores
    challenges = [os.urandom(32) for _ in range(CROWD)]

    async def ask(body):
        reader, writer = await asyncio.open_connection("127.0.0.1", appliance.port, ssl=context)
        head = b"POST /v1/evidence HTTP/1.1\r\nhost: a\r\nconnection: close\r\ncontent-length: %d"
        writer.write(head % len(body) + b"\r\n\r\n" + body)
        with closing(writer):
            return (await reader.read()).partition(b"\r\n\r\n")[2]

    async def ask_all():
        return await asyncio.gather(*(ask(challenge_body(each)) for each in challenges))

    start = time.perf_counter()
    replies = asyncio.run(ask_all())
    seconds = time.perf_counter() - start

    rounds = {}
    for challenge, reply in zip(challenges, replies, strict=True):
        evidence = AnyEvidence.model_validate_json(reply).current
        first = rounds.setdefault(merkle.root(challenge, evidence.path), evidence)
        assert (evidence.challenge, evidence.cpu, evidence.gpus) == (
            challenge,
            first.cpu,
            first.gpus,
        )
    policy = load_policy(appliance.policy)
    assert all(verify_saved(each, policy, datetime.now(UTC)).accepted for each in rounds.values())
    return {"seconds": round(seconds, 2), "reports": len(rounds), "kb_each": len(reply) // 1000}


def main():
    os.environ.update(KEYTURN_ALLOW_SIMULATED="1", no_proxy="127.0.0.1")
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    if not VECTORS.is_dir():
        print("Recorded evidence is left out: it is not in ../shared/vectors.", file=sys.stderr)

    def running(*patches):
        folder = Path(tempfile.mkdtemp(dir=scratch))
        return closing(
            Appliance(folder, placeholder_model(folder / "m"), ["stub_engine", *patches])
        )

    with tempfile.TemporaryDirectory() as scratch:
        with running() as appliance:
            actions = simulated(appliance.start()) | (recorded() if VECTORS.is_dir() else {})
            first, again = first_and_again(actions)
        with running("slow_reports") as appliance:
            waited = crowd(appliance.start())
        peer = {"gpu_alone_ms": beside_nvidia(scratch)} if VECTORS.is_dir() else {}
    results = {"verify_first_ms": first, "verify_again_ms": again, f"{CROWD}_challenges": waited}
    report(results | peer)


if __name__ == "__main__":
    main()
