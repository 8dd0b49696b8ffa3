from keyturn.cli.common import group

app = group("Pack, boot and measure the VM image.")
