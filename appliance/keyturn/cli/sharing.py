from keyturn.cli import bill, probe
from keyturn.cli.common import group

app = group("Measure what sharing leaks, and what it saves.")
app.command()(probe.probe)
app.command()(bill.bill)
app.add_typer(bill.convert, name="convert")
