"""One secret prompt through an engine in each mode and cache type, and each method on its dumps."""

import gc
import json
import logging
import secrets
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import product
from pathlib import Path

import torch
from torch import Tensor

from keyturn.engine.audit.methods import METHODS, View
from keyturn.engine.audit.report import MODES, Report
from keyturn.engine.audit.rows import Vocabulary
from keyturn.engine.audit.subject import CACHE_TYPES, Subject
from keyturn.errors import InputError


def run(model: Path, tokens: int, dump_folder: Path | None) -> Report:
    recovered: dict[str, dict[str, dict[str, float]]] = {mode: {} for mode in MODES}
    vocabulary = None
    for mode, dtype in product(MODES, CACHE_TYPES):
        logging.getLogger("keyturn").info("reading the %s cache in mode %s", dtype, mode)
        with _started(model, tokens, mode, dtype) as subject:
            if vocabulary is None:
                vocabulary = Vocabulary(subject.public_rows(), subject.layout)
                known, secret = (_draw(vocabulary, subject.prompt_length) for _ in range(2))
                filler = known[:1].expand_as(known)
                prompts = [vocabulary.tokens[x].tolist() for x in (filler, known, secret)]
            filler_dump, known_dump, secret_dump = subject.dumps(*prompts)
        view = View(vocabulary, subject.layout, filler_dump, known, known_dump, secret_dump)
        recovered[mode][dtype] = {
            name: int((method(view) == secret).sum()) / len(secret)
            for name, method in METHODS.items()
        }
        if dump_folder:
            name = mode if dtype == "bfloat16" else f"{mode}-{dtype}"
            (dump_folder / f"{name}.bin").write_bytes(secret_dump.numpy().tobytes())
    if dump_folder:
        (dump_folder / "prompt.json").write_text(json.dumps(prompts[-1]) + "\n")
    assert vocabulary is not None
    return Report(len(secret), len(vocabulary), recovered)


def _draw(vocabulary: Vocabulary, length: int) -> Tensor:
    """Not by torch's generator, whose seed the engine sets."""
    return torch.tensor([secrets.randbelow(len(vocabulary)) for _ in range(length)])


@contextmanager
def _started(model: Path, tokens: int, mode: str, dtype: str) -> Iterator[Subject]:
    gc.freeze()  # vLLM collects several times as it starts, and would walk every module each time
    try:
        subject = Subject(model, tokens, mode, dtype)
    except Exception as error:  # vLLM's errors share no base class
        raise InputError(f"the engine cannot load this model: {error}") from None
    with closing(subject):
        yield subject
