"""Tenants' LoRA adapters: checked, kept encrypted, and loaded on demand."""
