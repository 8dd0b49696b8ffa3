from keyturn.cli.common import group

app = group("This tenant's LoRA adapters.")
