class InvalidEvidence(Exception):
    """Evidence is malformed, or does not prove what it claims. The message says which part."""
