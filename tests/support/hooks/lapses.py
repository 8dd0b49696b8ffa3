"""Faults that the stress tests must notice, each on while a file of its name is in `scratch`."""

import os

from patches import _in_gateway_worker


def on_cue(process, scratch):
    def change():
        from keyturn.errors import ApiError
        from keyturn.gateway.access import Access
        from keyturn.gateway.ledger import Ledger
        from keyturn.gateway.metering import Meter
        from keyturn.gateway.relay import Relay
        from keyturn.gateway.schemas import Generation

        kept = []

        def lapse(owner, method):
            def install(faulty):
                sound = getattr(owner, method)

                def either(*args):
                    cued = (scratch / faulty.__name__).exists()
                    return faulty(sound, *args) if cued else sound(*args)

                setattr(owner, method, either)

            return install

        @lapse(Relay, "whole")
        def crossed_answers(whole, *args):
            kept.append(whole(*args))
            return kept[-2:][0]

        @lapse(Ledger, "write")
        def lost_usage(write, ledger):
            ledger.unwritten.clear()
            return True

        @lapse(Access, "recheck")
        def forgotten_orders(recheck, *args):
            pass

        @lapse(Generation, "for_engine")
        def strange_errors(for_engine, generation):
            raise ApiError(500, "engine_unavailable", generation.model_dump_json())

        @lapse(Meter, "enter")
        def leaks(enter, *args):
            kept.append((os.dup(0), os.urandom(1 << 18)))
            return enter(*args)

    _in_gateway_worker(process, change)
