"""The stub engine's adapters."""

from keyturn.engine.adapters.serving import Adapters


def attach(app, runtime):
    app.state.adapters = Adapters(runtime)
