"""What each account has used."""

import sqlite3

TABLES = ""  # part of the state's schema


def merge(db: sqlite3.Connection, backup: sqlite3.Connection) -> None:
    """Take in a backup's usage, within the caller's transaction. Nothing is counted twice."""
