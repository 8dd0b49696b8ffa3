import os
import sys
from pathlib import Path

from keyturn.files import home
from keyturn.gateway.server import Gateway
from keyturn.runtime import Runtime

os.environ.pop("LISTEN_PID", None)  # under systemd, gunicorn would take the listener twice
Gateway(Runtime(Path(sys.argv[1])), int(sys.argv[2]), home() / "state").run()
