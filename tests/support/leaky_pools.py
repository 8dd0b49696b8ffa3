"""Pools that a tenant who is no sponsor can change. `found_by` names the moves that notice."""

from dataclasses import replace

from keyturn_policies.sharing import SharingPolicy


class ReadVotes(SharingPolicy):
    found_by = ("plant", "sit_through_restart")

    def serve(self, member, items, eligible, now):
        if member.pool and member.sponsor is None and items[0] not in self._leases:
            member = replace(member, sponsor="readers")
        return super().serve(member, items, eligible, now)


class ReadRenews(SharingPolicy):
    found_by = ("outlast", "flood")

    def serve(self, member, items, eligible, now):
        served = super().serve(member, items, eligible, now)
        self._leases.keep("readers", [i for i in items[: served.hits] if i in self._leases], now)
        return served


class ReadDelaysEviction(SharingPolicy):
    """Leases end on time, but a full pool drops what was read least recently."""

    found_by = ("flood",)

    def serve(self, member, items, eligible, now):
        served = super().serve(member, items, eligible, now)
        for item in reversed(items[: served.hits]):
            if item in self._leases:
                self._leases._entries.move_to_end(item)
        return served

    def expire(self, now):
        ended = [item for item, entry in self._leases._entries.items() if entry.ends <= now]
        return [*map(self._leases.remove, ended), *super().expire(now)]


LEAKY = ReadVotes, ReadRenews, ReadDelaysEviction
