"""What the right answer is, worked out without the appliance."""

from functools import cache

from tests.support.crowds import LETTERS
from tests.support.hooks.reciting import recital

ROUNDING = 2e-3  # between two logits


class Recital:
    """The stub's answers, which differ from tenant to tenant."""

    def prompt(self, exchange):
        return exchange.prompt

    def begins_right(self, exchange):
        return exchange.text == recital(
            exchange.user.tenant_id, exchange.prompt, len(exchange.text)
        )


class Transformers:
    """The tiny model's: each letter is the likeliest after those before it."""

    def __init__(self, folder):
        from transformers import AutoModelForCausalLM

        self._model = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
        self._is_greedy = cache(self._is_greedy)

    def prompt(self, exchange):
        return f"user: {exchange.prompt}\nassistant: " if exchange.chat else exchange.prompt

    def begins_right(self, exchange):
        return not exchange.text or self._is_greedy(self.prompt(exchange), exchange.text)

    def _is_greedy(self, prompt, text):
        import torch

        tokens = torch.tensor(list((prompt + text).encode()))
        logits = self._model(tokens[None]).logits[0, len(prompt) - 1 : -1]
        best = logits[:, list(map(int, LETTERS))].max(-1).values
        chosen = logits.gather(1, tokens[len(prompt) :, None])[:, 0]
        return bool((best - chosen).abs().max() < ROUNDING)
