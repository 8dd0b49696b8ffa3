"""What goes into the statement."""

import logging
import threading

from keyturn.errors import engine_unavailable
from keyturn.runtime import Runtime, call
from keyturn.settings import settings_digest
from keyturn_attestation.claims import GpuMode, Statement
from keyturn_attestation.model_digest import file_stamps, model_digest

log = logging.getLogger("keyturn")


class Witness:
    """Hashes the settings and the model before the engine starts, since it could claim anything."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._settings_digest = settings_digest(runtime.settings_file.read_bytes())
        self._model_stamps = file_stamps(runtime.model)
        self.model = model_digest(runtime.model)
        self.settings = runtime.settings()
        self._sharing = runtime.sharing()
        self._lock = threading.Lock()
        self._engine = b""
        self._model_unchanged = False

    def statement(self, tls_certificate: bytes, gpu_mode: GpuMode) -> str:
        return Statement(
            tls_certificate=tls_certificate,
            release_key=self._release_key(),
            model=self.model,
            model_name=self.settings.model_name,
            settings=self._settings_digest,
            cache_mode=self.settings.cache_mode,
            sharing=self._sharing,
            operator=self.settings.operator,
            gpu_mode=gpu_mode,
        ).model_dump_json()

    def _release_key(self) -> bytes:
        # Asked of the engine itself, so that a subverted gateway cannot put in a key of its own.
        with self._lock:
            key = call(self._runtime.engine, "/release-key")
            if key != self._engine:  # a new engine has read the model's files anew
                self._model_unchanged = file_stamps(self._runtime.model) == self._model_stamps
                self._engine = key
                if not self._model_unchanged:
                    log.error("the model's files have changed; no evidence until a restart")
            if not self._model_unchanged:
                raise engine_unavailable()
            return key
