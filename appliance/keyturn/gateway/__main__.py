import sys
from pathlib import Path

from keyturn.files import home
from keyturn.gateway.server import Gateway
from keyturn.runtime import Runtime

Gateway(Runtime(Path(sys.argv[1])), int(sys.argv[2]), home() / "state").run()
