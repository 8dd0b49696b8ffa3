"""What runs on tenants', operators' and applications' own machines. It needs no torch or vLLM."""
