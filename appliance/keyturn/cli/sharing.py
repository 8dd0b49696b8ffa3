from keyturn.cli import bill
from keyturn.cli.common import group

app = group("Measure what sharing leaks, and what it saves.")
app.command()(bill.bill)
app.add_typer(bill.convert, name="convert")
