class InvalidEvidence(Exception):
    """Evidence is malformed, or does not prove what it claims. The message says which part."""


class NotGiven(InvalidEvidence):
    """A check lacks its input. A tenant refuses; an auditor of one file is told so."""


class CollectionFailed(Exception):
    """A device or a vendor did not give what evidence needs. The message is for the operator."""
