"""The stub engine's adapters: all is real but the worker, which holds nothing."""

from keyturn.engine.adapters import serving

MODULES = {
    f"model.layers.{layer}.self_attn.{kind}": shape
    for layer in range(2)
    for kind, shape in {"q_proj": (64, 64), "v_proj": (32, 64)}.items()
}


class Core:
    async def load_adapter(self, number, pieces):
        pass

    async def drop_adapter(self, number):
        pass


def attach(app, runtime):
    app.state.adapters = serving.Adapters(runtime, app.state.keyring, Core(), MODULES)
    serving.attach(app)
