"""Running a verifier's checks, so that a refusal can name every one that failed."""

from collections.abc import Callable

from keyturn_attestation.claims import Check
from keyturn_attestation.errors import InvalidEvidence, NotGiven


class Checklist(list[Check]):
    def check[**Arguments](
        self,
        name: str,
        action: Callable[Arguments, str],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> bool:
        """`action` says what held, or raises InvalidEvidence."""
        detail = self.attempt(name, action, *args, **kwargs)
        if detail is not None:
            self.append(Check(name, True, detail))
        return detail is not None

    def attempt[**Arguments, Result](
        self,
        name: str,
        action: Callable[Arguments, Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result | None:
        """For a step whose result later checks need. Only its failure is listed."""
        try:
            return action(*args, **kwargs)
        except NotGiven as error:
            self.append(Check(name, None, str(error)))
        except InvalidEvidence as error:
            self.append(Check(name, False, str(error)))
        return None


def expect(subject: str, expected: object, found: object) -> None:
    if found != expected:
        raise InvalidEvidence(f"expected {subject} {expected}, found {found}")


def verify_binding(found: bytes, expected: bytes | None) -> str:
    """For a nonce or report data. `expected` must be the verifier's own, never the evidence's."""
    if expected is None:
        raise NotGiven(f"no value was given to expect; found {found.hex()}")
    if found != expected:
        raise InvalidEvidence(
            "made for another challenge or statement: "
            f"expected {expected.hex()}, found {found.hex()}"
        )
    return "made for this challenge"
