"""`keyturn audit cache`: through the command, and its judgement on made-up rows and figures."""

import json
import shutil
import subprocess
import sys
from fractions import Fraction
from math import comb

import pytest
import torch

from keyturn.engine.audit.methods import METHODS, View
from keyturn.engine.audit.report import Report
from keyturn.engine.audit.rows import NO_GUESS, Vocabulary
from keyturn.errors import InputError
from keyturn_kernels.layout import Layout
from tests.support.appliance import HOOKS, KEYTURN, users_environment
from tests.support.models import DEEPSEEK, placeholder_model, tiny_model

TYPES = ("bfloat16", "fp8")
LATENT = DEEPSEEK | {"first_k_dense_replace": 2}  # both layers dense
LAYOUT = Layout((16, 16), torch.bfloat16)


def audit(*arguments, status=0, command=KEYTURN, **environment):
    done = subprocess.run(
        [*command, "audit", "cache", *map(str, arguments)],
        env=users_environment(**environment),
        capture_output=True,
        text=True,
    )
    assert done.returncode == status and "Traceback" not in done.stderr, done.stdout + done.stderr
    return done


def read(dump):
    return torch.frombuffer(bytearray(dump.read_bytes()), dtype=torch.uint8)


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    dumps = tmp_path_factory.mktemp("audit") / "new" / "folder"
    return json.loads(audit("--json", "--dump", dumps).stdout), dumps


@pytest.mark.engine
@pytest.mark.long
def test_smollm2s_prompt_comes_back_unless_sealed(smollm2):
    result, _ = smollm2
    assert list(result) == ["off", "rotated", "sealed"]
    for mode, found in result.items():
        assert found["tokens"] == 1024
        shares = [found["types"][dtype]["methods"][name] for dtype in TYPES for name in METHODS]
        for share in (found["tokens_recovered"], *shares):
            assert share <= 3 / 1024 if mode == "sealed" else share >= 0.95


@pytest.mark.engine
@pytest.mark.parametrize(("suffix", "size"), [("", 2), ("-fp8", 1)], ids=TYPES)
@pytest.mark.parametrize("mode", ["off", "rotated", "sealed"])
@pytest.mark.long
def test_only_sealed_dumps_are_uniform(smollm2, mode, suffix, size):
    data = read(smollm2[1] / f"{mode}{suffix}.bin")
    assert len(data) == 1024 * 3 * 128 * size
    expected = len(data) / 256
    chi_square = ((data.bincount(minlength=256) - expected) ** 2 / expected).sum()
    assert (
        130 < chi_square < 420 if mode == "sealed" else chi_square > 10_000
    )  # 255, give or take 23


@pytest.fixture(scope="module")
def repeated_nonces(tmp_path_factory):
    """On a model that also has a sliding window, and too short a context."""
    folder = tmp_path_factory.mktemp("audit")
    model = tiny_model(folder / "m", "Mistral", sliding_window=24, max_position_embeddings=600)
    patch = {"KEYTURN_TEST_PATCHES": "repeated_nonces", "PYTHONPATH": str(HOOKS)}
    arguments = "--model", model, "--dump", folder, "--json"
    return audit(*arguments, status=1, KEYTURN_HOME=str(folder / "home"), **patch), folder


@pytest.mark.engine
def test_repeated_nonces_fail_the_audit_by_xor_alone(repeated_nonces):
    done, _ = repeated_nonces
    sealed = json.loads(done.stdout)["sealed"]
    assert sealed["tokens"] == 599 and sealed["tokens_recovered"] >= 0.95
    for dtype in TYPES:
        shares = sealed["types"][dtype]["methods"]
        assert shares.pop("xor") >= 0.95 and max(shares.values()) <= sealed["chance"]["limit"]
        assert f"the sealed {dtype} cache gave back" in done.stderr
    assert "too weak" not in done.stderr


@pytest.mark.engine
def test_the_dumps_hold_the_prompts_rows(repeated_nonces):
    from transformers import AutoModel

    _, folder = repeated_nonces
    model = AutoModel.from_pretrained(folder / "m")
    prompt, first = torch.tensor(json.loads((folder / "prompt.json").read_text())), model.layers[0]
    plain = first.self_attn.v_proj(first.input_layernorm(model.embed_tokens(prompt)))
    off, rotated = (
        read(folder / f"{mode}.bin").view(torch.bfloat16).view(599, 2, 2, 16)[:, :, 1].flatten(1)
        for mode in ("off", "rotated")
    )
    assert (off - plain).abs().max() < 0.1 < 1 < (rotated - plain).abs().max()


@pytest.mark.engine
@pytest.mark.long
def test_latent_attention_as_a_table(tmp_path):
    model = tiny_model(tmp_path / "m", **LATENT)
    header, *lines = audit("--model", model, "--tokens", 500).stdout.splitlines()
    assert header.split()[2:] == ["norms", "inner", "products", "known", "prompt", "xor"]
    for mode, _, *shares in map(str.split, lines[:6]):
        *others, known_prompt, xor = (float(share.removesuffix("%")) for share in shares)
        assert max(*others, known_prompt, xor) < 5 if mode == "sealed" else known_prompt >= 95
    assert "500 tokens" in lines[-2] and lines[-1].startswith("Passed")


@pytest.mark.engine
def test_damaged_weights_are_bad_input(tiny_llama, tmp_path):
    model = shutil.copytree(tiny_llama, tmp_path / "m")
    (model / "model.safetensors").write_bytes(b"cut short")
    done = audit("--model", model, "--json", status=2)
    assert "cannot load this model" in json.loads(done.stdout)["error"]["message"]


def test_bad_input_is_explained(tmp_path):
    model, other = (placeholder_model(tmp_path / name) for name in ("model", "other"))
    (other / "config.json").write_text('{"architectures": ["GPT2LMHeadModel"]}')
    for arguments, message in [
        (["--model", tmp_path / "missing"], "does not exist"),
        (["--model", tmp_path], "no safetensors"),
        (["--model", "nobody/nothing"], "cannot be fetched"),
        (["--model", other], "These are served"),
        (["--model", model, "--dump", model / "config.json"], "cannot write dumps"),
        (["--tokens", 0], "--tokens"),
    ]:
        done = audit(*arguments, status=2, HF_HUB_OFFLINE="1")
        assert message in done.stderr and not done.stdout


def test_the_light_client_names_what_is_missing():
    hide = "import sys; sys.modules.update(vllm=None, torch=None, huggingface_hub=None)"
    command = [sys.executable, "-c", f"{hide}; from keyturn.cli import main; main()"]
    assert "`appliance` extra" in audit(status=1, command=command).stderr


def made_up(rows, store):
    """A view of 256 tokens whose rows pass through `store`, and the secret."""
    known, secret = torch.randint(len(rows), (2, 256))
    filler, known_dump, secret_dump = (
        store(rows[prompt]).bfloat16().view(torch.uint8) for prompt in (0 * known, known, secret)
    )
    return View(Vocabulary(rows, LAYOUT), LAYOUT, filler, known, known_dump, secret_dump), secret


@pytest.fixture
def rows():
    torch.manual_seed(0)
    return torch.randn(100, 3, LAYOUT.width)


@pytest.mark.parametrize("garbage", [torch.nan, torch.inf, -1e30])
@pytest.mark.parametrize("name", METHODS)
def test_garbage_is_no_guess_and_hides_no_other_head(rows, name, garbage):
    view, _ = made_up(rows, lambda stored: stored.fill_(garbage))
    guesses = METHODS[name](view)
    assert len(guesses.unique()) == 1 and (name == "xor" or guesses[0] == NO_GUESS)
    view, secret = made_up(rows, lambda stored: stored.index_fill(1, torch.tensor(0), garbage))
    assert (METHODS[name](view) == secret).float().mean() >= 0.95


def test_inner_products_mend_what_noisy_norms_miss(rows):
    view, secret = made_up(rows, lambda stored: stored + 0.4 * torch.randn_like(stored))
    assert (METHODS["norms"](view) == secret).float().mean() < 0.6
    assert (METHODS["inner_products"](view) == secret).float().mean() >= 0.95


def test_identical_tokens_count_once(rows):
    rows[50:] = 0
    assert Vocabulary(rows, LAYOUT).tokens.tolist() == list(range(51))
    for useless in (rows[50:], rows / 0):
        with pytest.raises(InputError):
            Vocabulary(useless, LAYOUT)


def report(tokens=1024, candidates=49152, **fp8):
    """All is well but for the FP8 shares given."""
    recovered = {
        mode: {
            dtype: dict.fromkeys(METHODS, 0.0) | {"xor": share}
            for dtype, share in zip(TYPES, (usual, fp8.get(mode, usual)), strict=True)
        }
        for mode, usual in {"off": 1.0, "rotated": 1.0, "sealed": 0.0}.items()
    }
    return Report(tokens, candidates, recovered)


@pytest.mark.parametrize(("n", "candidates"), [(1024, 49152), (599, 256), (64, 2)])
def test_the_chance_limit_is_the_least_with_a_millionth_of_false_alarms(n, candidates):
    def alarm(limit):
        ways = sum(comb(n, k) * (candidates - 1) ** (n - k) for k in range(limit + 1, n + 1))
        return 8 * Fraction(ways, candidates**n)

    limit = round(report(n, candidates).chance_limit * n)
    assert alarm(limit) <= 1e-6 < alarm(limit - 1)


@pytest.mark.parametrize(
    ("mode", "share", "failure"),
    [
        ("sealed", 3 / 1024, None),
        ("sealed", 4 / 1024, "the sealed fp8 cache gave back 0.4%"),
        ("rotated", 0.95, None),
        ("rotated", 0.94, "too weak"),
        ("off", 0.94, "too weak"),
    ],
)
def test_the_worse_type_decides(mode, share, failure):
    made = report(**{mode: share})
    assert made.document()[mode]["tokens_recovered"] == share
    assert [failure in text for text in made.failures()] == [True] * bool(failure)
