import sys
from pathlib import Path

from keyturn.engine import quantisation
from keyturn.engine.architectures import backend_for
from keyturn.engine.launch import serve
from keyturn.errors import KeyturnError
from keyturn.runtime import Runtime

if __name__ == "__main__":  # vLLM's child process imports this module again
    runtime = Runtime(Path(sys.argv[1]))
    try:
        backend_for(runtime.model)  # a refusal comes at once, before vLLM is imported
        engine = runtime.settings().engine
        quantisation.options(runtime.model, engine.quantization, engine.device)
        serve(runtime)
    except KeyturnError as error:
        sys.exit(f"engine: {error}")
