"""The channels that the bound leaves out: a neighbour guesses whether the target hit or missed."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice, pairwise

from keyturn.client.probing.crowd import Guest
from keyturn.client.probing.guessing import Seen, Times
from keyturn.client.probing.prompts import Target
from keyturn.client.probing.stopwatch import Stopwatch
from keyturn.errors import KeyturnError

LEAD_TOKENS = 4  # until the neighbour's stream has settled
WINDOW = 2  # in misses' times; the same in both worlds, so that its end gives nothing away


class Neighbour:
    """It knows when the target sends, and sees only its own answers. Its findings are in ms."""

    def __init__(self, watch: Stopwatch, guest: Guest, first_token: Times) -> None:
        self._watch, self._guest, self._first_token = watch, guest, first_token

    def in_batch(self, target: Target, hit: bool) -> Seen:
        """The longest and the mean gap between its tokens while the target is served."""
        request = target.request(hit)
        with ThreadPoolExecutor(1) as aside, closing(self._watch.stream(self._guest)) as tokens:
            times = list(islice(tokens, LEAD_TOKENS))[-1:]
            sending = aside.submit(request)
            for ms in tokens:
                times.append(ms)
                if ms - times[0] >= WINDOW * self._first_token.miss:
                    break
            else:
                raise KeyturnError("the neighbour's stream ended too soon to measure")
        sending.result()  # only now, since it may have been queued behind the stream
        gaps = [later - earlier for earlier, later in pairwise(times)]
        return {"batch": max(gaps), "decode-rate": sum(gaps) / len(gaps)}

    def in_queue(self, target: Target, hit: bool) -> Seen:
        """The time to its first token, asked for while even a hit would still be under way."""
        with ThreadPoolExecutor(1) as aside:
            sending = aside.submit(target.request(hit))
            self._watch.wait(self._first_token.hit / 2)
            ms = self._watch.ask(self._guest, "Be brief.").ms
            sending.result()
        return {"queue": ms}
