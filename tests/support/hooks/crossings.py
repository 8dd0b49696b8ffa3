"""Faults in isolation, each of which is on while a file of its name exists in `scratch`."""


def adapters(process, scratch):
    """A name stands for the adapter of whichever tenant was the last to begin using it."""
    if process == "engine":
        from keyturn.engine.adapters.serving import Adapters

        using, owners = Adapters.using, []

        def by_name_alone(self, tenant, model, *rest):
            if (scratch / "adapters").exists() and model == "audit":
                if tenant not in owners:
                    owners.append(tenant)
                tenant = owners[-1]
            return using(self, tenant, model, *rest)

        Adapters.using = by_name_alone


def keys(process, scratch):
    """A request gets the key of the one before, and so reads its blocks under another tenant's."""
    if process == "engine":
        from keyturn.engine.request_keys import RequestKeys

        assign, last = RequestKeys.assign, [""]

        def one_behind(self, row, handle, *rest):
            stale, last[0] = last[0], handle
            crossed = (scratch / "keys").exists() and self.key_of(stale)
            assign(self, row, stale if crossed else handle, *rest)

        RequestKeys.assign = one_behind


def partitions(process, scratch):
    """Only the caller's own salt is left of a partition's name."""
    if process == "engine":
        from keyturn.engine.ticket import Ticket

        fields = Ticket.fields

        def merged(ticket, user, salt, *rest):
            own = fields(ticket, user, salt, *rest)
            if (scratch / "partitions").exists():
                own["cache_salt"] = fields(Ticket(""), salt)["cache_salt"]
            return own

        Ticket.fields = merged
