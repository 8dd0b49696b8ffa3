"""Hardware evidence: its format, its verifiers and a simulator. Evidence in, claims out."""
