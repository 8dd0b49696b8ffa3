from keyturn.cli.common import group

app = group("Measure what sharing leaks, and what it saves.")
