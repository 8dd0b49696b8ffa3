"""TPM 2.0 quotes of the SHA-256 bank (TPMS_ATTEST, in part 2 of the TPM Library specification)."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from keyturn_attestation.errors import InvalidEvidence
from keyturn_attestation.verify.reader import Reader

# An attestation key refuses to sign outside data that starts with these four bytes.
GENERATED = b"\xffTCG"
ATTEST_QUOTE = b"\x80\x18"
SHA256 = 0x000B
CLOCK_AND_FIRMWARE_SIZE = 17 + 8


@dataclass(frozen=True)
class Quote:
    nonce: bytes
    selection: list[int]
    digest: bytes

    def covers(self, pcrs: Sequence[bytes]) -> bool:
        return len(pcrs) == len(self.selection) and _digest(pcrs) == self.digest


def verify(quote: bytes, signature: bytes, pcrs: Sequence[bytes], key: rsa.RSAPublicKey) -> Quote:
    parsed = parse_unverified(quote)
    try:
        key.verify(signature, quote, padding.PKCS1v15(), hashes.SHA256())
    except InvalidSignature:
        raise InvalidEvidence("the quote is not signed by the vTPM's key") from None
    if not parsed.covers(pcrs):
        raise InvalidEvidence(
            f"expected {len(parsed.selection)} PCRs with the digest {parsed.digest.hex()}, "
            f"found {len(pcrs)} with {_digest(pcrs).hex()}"
        )
    return parsed


def parse_unverified(quote: bytes) -> Quote:
    reader = Reader(quote, "the quote", "big")
    if (start := reader.take(6)) != (expected := GENERATED + ATTEST_QUOTE):
        raise InvalidEvidence(f"expected a TPM's quote ({expected.hex()}), found {start.hex()}")
    reader.sized(2)  # the signer's name
    nonce = reader.sized(2)
    reader.take(CLOCK_AND_FIRMWARE_SIZE)
    parsed = Quote(nonce, read_selection(reader), reader.sized(2))
    if reader.remaining:
        raise InvalidEvidence("the quote has data after its end")
    return parsed


def read_selection(reader: Reader) -> list[int]:
    """The PCRs in a TPML_PCR_SELECTION. A bank that firmware leaves empty is anyone's to fill."""
    if (banks := reader.number(4)) != 1:
        raise InvalidEvidence(f"expected PCRs of one bank, found {banks} banks")
    if (bank := reader.number(2)) != SHA256:
        raise InvalidEvidence(f"expected the SHA-256 bank ({SHA256:#x}), found {bank:#x}")
    bits = int.from_bytes(reader.sized(1), "little")
    return [pcr for pcr in range(bits.bit_length()) if bits >> pcr & 1]


def _digest(pcrs: Sequence[bytes]) -> bytes:
    return hashlib.sha256(b"".join(pcrs)).digest()
