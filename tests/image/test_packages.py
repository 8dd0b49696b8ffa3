"""Getting locked packages, from a mirror on loopback."""

import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from image.builder import assembly, debian, packages
from image.builder.packages import Package
from image.builder.places import cached
from keyturn.errors import InputError, KeyturnError
from keyturn.image.build import Description
from tests.support.appliance import free_port

CONTENT = b"a package"
DIGEST = hashlib.sha256(CONTENT).hexdigest()
PLAIN = Package("plain", "1.0", DIGEST, "pool/main/plain.deb")


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """Its folder. It has `PLAIN`, which the lock `some` names."""
    for name in ("CACHE", "LOCKS"):
        monkeypatch.setattr(packages, name, tmp_path)
    packages.write_lock("some", [PLAIN])
    (tmp_path / "debian/pool/main").mkdir(parents=True)
    (tmp_path / "debian" / PLAIN.path).write_bytes(CONTENT)
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("DEBIAN_MIRROR", f"http://127.0.0.1:{server.server_port}/debian/")
        debian.mirror.cache_clear()
        yield tmp_path / "debian"
        debian.mirror.cache_clear()
        server.shutdown()


def test_a_package_is_fetched_once_and_again_if_its_copy_is_damaged(mirror):
    assert debian.locked("some") == [PLAIN]
    PLAIN.file.write_bytes(b"rot")
    assert debian.locked("some")[0].file.read_bytes() == CONTENT
    (mirror / PLAIN.path).unlink()
    assert debian.locked("some") == [PLAIN]


def test_a_package_with_another_hash_is_refused(mirror):
    (mirror / PLAIN.path).write_bytes(b"a trojan")
    with pytest.raises(KeyturnError, match=r"plain 1\.0: .* another hash"):
        debian.locked("some")
    assert not PLAIN.file.exists()


def test_all_that_have_gone_are_named_with_what_to_do(mirror):
    gone = [Package(name, "2", "0" * 64, f"pool/updates/{name}.deb") for name in ("one", "two")]
    packages.write_lock("some", [PLAIN, *gone])
    with pytest.raises(KeyturnError) as refusal:
        debian.locked("some")
    facts = "one 2", "two 2", "/debian-security/pool/", "404", "DEBIAN_MIRROR", "make image-lock"
    assert all(fact in str(refusal.value) for fact in facts) and "plain" not in str(refusal.value)


def test_a_mirror_that_is_down_is_named(mirror):
    with pytest.raises(KeyturnError, match="cannot be reached"):
        packages.fetch([PLAIN], lambda package: f"http://127.0.0.1:{free_port()}/")


def test_a_cached_folder_is_made_anew_after_a_change_or_a_failure(tmp_path):
    lock, made = tmp_path / "lock", []

    def make(folder):
        made.append((lock.read_text(), list(folder.iterdir())))
        (folder / "product").touch()
        if made == [("a", [])]:
            raise KeyboardInterrupt

    lock.write_text("a")
    with pytest.raises(KeyboardInterrupt):
        cached(tmp_path / "cache", [lock], make)
    for text in "aab":
        lock.write_text(text)
        cached(tmp_path / "cache", [lock], make)
    assert made == [("a", []), ("a", []), ("b", [])]


def test_a_build_replaces_nothing_but_an_image(tmp_path):
    for name in ("build.json", "state.raw"):
        (tmp_path / name).touch()
    with pytest.raises(InputError, match=r"state\.raw is no part of an image"):
        assembly.build(Description(release="1", profile="simulated"), tmp_path)
