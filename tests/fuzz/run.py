"""`make fuzz`: atheris on each parser. Logs, corpora and failing inputs go to build/fuzz/."""

import argparse
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import atheris

OUTPUT = Path("build/fuzz")


def fuzz_here(name, seconds):
    with atheris.instrument_imports(include=["keyturn_attestation"]):
        from keyturn_attestation.errors import InvalidEvidence
        from tests.fuzz.targets import targets

    seed, parse = targets()[name]

    def attempt(data):
        with suppress(InvalidEvidence):
            parse(data)

    corpus = OUTPUT / name
    shutil.rmtree(corpus, ignore_errors=True)  # it was signed under other keys
    corpus.mkdir(parents=True)
    (corpus / "seed").write_bytes(seed)
    options = [f"-max_total_time={seconds}", f"-max_len={2 * len(seed)}", "-timeout=10"]
    atheris.Setup([name, str(corpus), f"-artifact_prefix={corpus}-", *options], attempt)
    atheris.Fuzz()


def fuzz_apart(name, seconds):
    """libFuzzer ends its process, so each target has one."""
    log = OUTPUT / f"{name}.log"
    with log.open("w") as output:
        command = [sys.executable, "-m", __spec__.name, "--here", "--seconds", str(seconds), name]
        failed = subprocess.run(command, stdout=output, stderr=output).returncode
    done = re.search("^Done .*", log.read_text(errors="replace"), re.MULTILINE)
    print(f"{name:<18} {f'FAILED: see {log}' if failed else done[0]}", flush=True)
    return failed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="default: all targets")
    parser.add_argument("--seconds", type=int, default=600, help="for each target")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--here", action="store_true", help="run one target in this process")
    options = parser.parse_args()
    if options.here:
        return fuzz_here(*options.names, options.seconds)

    from tests.fuzz.targets import targets

    OUTPUT.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(options.jobs) as pool:
        names = options.names or targets()
        return any(list(pool.map(lambda name: fuzz_apart(name, options.seconds), names)))


if __name__ == "__main__":
    sys.exit(main())
