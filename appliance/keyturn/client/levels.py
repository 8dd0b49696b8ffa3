"""A tenant's choice of sharing level, and what it comes to on one appliance."""

from dataclasses import dataclass

from keyturn.errors import InputError
from keyturn.protocol.record import Record
from keyturn_attestation.claims import Sharing
from keyturn_policies.sharing import DEFAULT_Q, Level, Member


@dataclass(frozen=True)
class Choice:
    level: Level
    q: float | None = None

    def applied(self, record: Record, offered: Sharing) -> Record:
        """The q is never the statement's, which the operator chooses."""
        # Choosing again, to accept a new catalogue, must not raise a q that was typed before.
        usual = record.accepted.pool_q if record.sharing == "pool" else DEFAULT_Q
        q = usual if self.q is None else self.q
        return record.choosing(self.level, Sharing(catalogue=offered.catalogue, pool_q=q))


def typed_choice(level: Level | None, q: float | None) -> Choice | None:
    if q is not None and level != "pool":
        raise InputError("--q goes with the level `pool` only")
    if q is not None and not 0 <= q <= 1:
        raise InputError(f"--q takes a chance from 0 to 1, such as {DEFAULT_Q}")
    return None if level is None else Choice(level, q)


def on_offer(offered: Sharing) -> str:
    catalogue = f"the catalogue {offered.catalogue}" if offered.catalogue else "no catalogue"
    pool = f"a pool with q = {offered.pool_q:g}" if offered.pool_q > 0 else "no pool"
    return f"The appliance offers {catalogue}, and {pool}."


@dataclass(frozen=True)
class Terms:
    record: Record
    offered: Sharing

    @property
    def reads(self) -> Member:
        """Without the tenant's seed, so that nothing here can show its coin."""
        return Member.of("", b"", self.record.sharing, self.record.accepted, self.offered)

    @property
    def effective_q(self) -> float:
        return min(self.record.accepted.pool_q, self.offered.pool_q) if self.reads.pool else 0.0

    @property
    def catalogue(self) -> str:
        if self.offered.catalogue is None:
            return "none"
        if self.record.sharing == "private":
            return "unused"
        return "pinned" if self.reads.catalogue else "changed"

    def summary(self) -> dict[str, object]:
        return {
            "sharing": self.record.sharing,
            "accepted_q": self.record.accepted.pool_q,
            "effective_q": self.effective_q,
            "catalogue": self.catalogue,
        }

    def about_catalogue(self, name: str) -> str:
        return {
            "none": "This appliance offers no catalogue.",
            "unused": "This tenant is private, and does not read the catalogue.",
            "pinned": "This tenant reads the catalogue, which tells other tenants nothing.",
            "changed": "The appliance's catalogue is not the one that this tenant accepted, so it "
            f"is not read. See it with `keyturn tenant catalogue {name}`, and accept it with "
            f"`keyturn tenant sharing {name} {self.record.sharing}`.",
        }[self.catalogue]

    def explanation(self, name: str) -> str:
        level, accepted = self.record.sharing, self.record.accepted.pool_q
        if level == "private":
            return "Sharing: private. This tenant reads its own cache only, and adds to no other."
        lines = [f"Sharing: {level}.", self.about_catalogue(name)]
        if self.reads.pool:
            lines.append(
                f"It reads the pool. A hidden coin, with a chance of {self.effective_q:g} (it "
                f"accepts up to {accepted:g}), makes it a sponsor for life. If it is one, its "
                "leading system messages count towards the pool, and another tenant who guesses "
                "one word for word can confirm that somebody sent it, for 7 days or more, also "
                "after this tenant leaves the pool. Keep secrets out of those messages, or send "
                "`prompt_cache_key` with them."
            )
        elif level == "pool":
            lines.append(
                "This appliance offers no pool. If it opens one, this tenant joins it, "
                f"with a q of {accepted:g} at most."
            )
        return "\n".join(lines)
