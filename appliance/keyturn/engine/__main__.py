import sys
from pathlib import Path

from keyturn.engine.architectures import check_architecture
from keyturn.engine.launch import serve
from keyturn.errors import KeyturnError
from keyturn.runtime import Runtime

if __name__ == "__main__":  # vLLM's child process imports this module again
    runtime = Runtime(Path(sys.argv[1]))
    try:
        check_architecture(runtime.model)
    except KeyturnError as error:
        sys.exit(f"engine: {error}")
    serve(runtime)
