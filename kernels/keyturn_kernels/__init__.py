"""Attention over a per-tenant protected cache: tensors in, tensors out, no vLLM."""
