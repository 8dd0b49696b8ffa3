"""A tokenizer remembers words, so its speed would tell one tenant which words another has sent."""

from typing import Any


def switch_off() -> None:
    """Call before vLLM makes a tokenizer. It uses only copies, and each has a new cache."""
    from transformers import TokenizersBackend

    def restore(tokenizer: Any, state: dict[str, Any]) -> None:
        vars(tokenizer).update(state)
        if resize := getattr(tokenizer.backend_tokenizer.model, "_resize_cache", None):
            resize(0)  # BPE and Unigram have one

    TokenizersBackend.__setstate__ = restore  # type: ignore[attr-defined]
