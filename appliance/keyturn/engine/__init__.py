"""The official vLLM, extended by plugins. The only part that holds tenants' keys."""
