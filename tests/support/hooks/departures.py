"""Faults in a tenant's removal, each cued by a file in the scratch folder."""

from patches import _in_gateway_worker


def on_cue(process, scratch):
    """`hold` stops visits on their way to the engine, `impatient` shortens the wait for an
    eviction, and `careless` skips it."""

    def change():
        import gevent

        from keyturn.gateway import departures
        from keyturn.gateway.reception import Reception

        call, init = departures.call, Reception.__init__

        def evict(*request, timeout):
            if not (scratch / "careless").exists():
                call(*request, timeout=0.2 if (scratch / "impatient").exists() else timeout)

        def holding(reception, desk, tell_engine):
            def held(visit):
                if (hold := scratch / "hold").exists():
                    hold.write_text("held")
                while hold.exists():
                    gevent.sleep(0.01)
                return tell_engine(visit)

            init(reception, desk, held)

        departures.call, departures.RETRY_SECONDS, Reception.__init__ = evict, 0.2, holding

    _in_gateway_worker(process, change)
