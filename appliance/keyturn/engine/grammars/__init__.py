"""Holding an answer to a grammar, which a tenant has chosen and which is therefore hostile."""
