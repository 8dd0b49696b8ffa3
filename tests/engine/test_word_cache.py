"""The tokenizer that all tenants share must not remember their words."""

import pytest
from tokenizers import Tokenizer, models
from transformers import TokenizersBackend

from keyturn.engine import word_cache


@pytest.mark.parametrize("switched_off", [True, False])
def test_vllms_tokenizers_remember_no_word(monkeypatch, switched_off):
    from vllm.tokenizers.hf import maybe_make_thread_pool

    if switched_off:
        monkeypatch.setattr(TokenizersBackend, "__setstate__", None, raising=False)  # to undo it
        word_cache.switch_off()

    def encode(tokenizer, word, suffix):
        """A suffix that no token has changes a word's tokens, unless they are remembered."""
        tokenizer.backend_tokenizer.model.end_of_word_suffix = suffix
        return tokenizer.backend_tokenizer.encode(word).ids

    monkeypatch.setattr(TokenizersBackend, "encode", encode)
    model = models.BPE({"a": 0, "b": 1, "ab": 2}, [("a", "b")])
    pool = maybe_make_thread_pool(TokenizersBackend(tokenizer_object=Tokenizer(model)))
    assert pool.encode("ab", None) == [2]
    assert pool.encode("ab", "!") == ([0] if switched_off else [2])
