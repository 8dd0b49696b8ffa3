"""NVIDIA's reference integrity manifests (RIMs): SWID tags with an enveloped XML signature."""

import base64
import re
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache

from cryptography import x509
from lxml import etree

from keyturn_attestation.errors import InvalidEvidence
from keyturn_attestation.evidence import MAX_CHAIN_LENGTH
from keyturn_attestation.verify.certificates import name_of, verify_chain
from keyturn_attestation.verify.ocsp import is_responder

SWID = "{http://standards.iso.org/iso/19770/-2/2015/schema.xsd}"
DSIG = "{http://www.w3.org/2000/09/xmldsig#}"
HASH = "{http://www.w3.org/2001/04/xmlenc#sha384}Hash"

# NVIDIA's have about 21 KB, 90 elements and 650 attributes, and are 6 deep.
MAX_RIM_BYTES = 256 << 10
MAX_ELEMENTS = 1024
MAX_ATTRIBUTES = 4096
MAX_NAMESPACES = 64
TOO_DEEP = "/*" * 9

DECLARATION = re.compile(rb"""\A<\?xml version=["']1\.0["']( encoding=["'](?i:utf-8)["'])?\?>\s?""")
# XML's canonical form hides these from the signature: a lone CR, and a tab or line end in a tag.
UNSIGNED_SPACE = re.compile(rb"\r(?!\n)|<[^<>\t\n]*+[\t\n]")


@dataclass(frozen=True)
class Rim:
    chain: list[bytes]
    edition: str
    product: str
    version: str
    measurements: dict[int, list[bytes]]  # the active ones, each with its alternatives


def verify(xml: bytes, roots: Collection[str], at: datetime) -> Rim:
    signer = verify_chain(chain_of(xml), roots, at)[0]
    if is_responder(signer):  # an online key, under the same root
        raise InvalidEvidence(f"{name_of(signer)!r} signs OCSP answers, not RIMs")
    return _read_signed(xml, signer)


@lru_cache(maxsize=4)
def chain_of(xml: bytes) -> list[bytes]:
    """The signer's chain, unverified."""
    path = f"{DSIG}Signature/{DSIG}KeyInfo/{DSIG}X509Data/{DSIG}X509Certificate"
    found = _parse(xml).findall(path)
    if not 2 <= len(found) <= MAX_CHAIN_LENGTH:
        raise InvalidEvidence(f"expected a chain in the RIM, found {len(found)} certificates")
    return [_decode(element.text or "") for element in found]


def _decode(text: str) -> bytes:
    encoded = re.sub(r"\n *", "", text.replace("\r\n", "\n")).encode()
    try:
        if base64.b64encode(der := base64.b64decode(encoded)) == encoded:
            return der
    except ValueError:
        pass
    raise InvalidEvidence("a certificate in the RIM is not base64")


def _parse(xml: bytes) -> etree._Element:
    """Whatever could expand, or hide from the signature, is refused before a parser sees it."""
    if len(xml) > MAX_RIM_BYTES:
        raise InvalidEvidence(f"the RIM is larger than {MAX_RIM_BYTES >> 10} KiB")
    body = DECLARATION.sub(b"", xml).rstrip(b"\r\n")  # some of NVIDIA's files end in line feeds
    if b"<!" in body or b"<?" in body:
        raise InvalidEvidence("the RIM has a DOCTYPE, entity, comment or processing instruction")
    if not (body.startswith(b"<") and body.endswith(b">")) or b"\0" in body:
        raise InvalidEvidence("the RIM is not one XML element in UTF-8, with nothing around it")
    if UNSIGNED_SPACE.search(xml):
        raise InvalidEvidence("the RIM has white space that its signature does not cover")
    limits = {b"<": MAX_ELEMENTS, b"=": MAX_ATTRIBUTES, b"xmlns": MAX_NAMESPACES}
    if any(body.count(mark) > limit for mark, limit in limits.items()):
        raise InvalidEvidence("the RIM has too many elements, attributes or namespaces")
    parser = etree.XMLParser(encoding="utf-8", resolve_entities=False, no_network=True)
    try:
        tag = etree.fromstring(body, parser)
    except etree.XMLSyntaxError:
        raise InvalidEvidence("the RIM is not well-formed XML") from None
    if tag.xpath(TOO_DEEP):
        raise InvalidEvidence("the RIM is nested too deeply")
    _verify_shape(tag)
    return tag


def _verify_shape(tag: etree._Element) -> None:
    """One signature, over the whole document, with no room in it for a second document."""
    parts = [[part.tag for part in signature] for signature in tag.iter(f"{DSIG}Signature")]
    references = [reference.get("URI") for reference in tag.iter(f"{DSIG}Reference")]
    if (
        tag.tag != f"{SWID}SoftwareIdentity"
        or parts != [[f"{DSIG}SignedInfo", f"{DSIG}SignatureValue", f"{DSIG}KeyInfo"]]
        or references != [""]
    ):
        raise InvalidEvidence("the RIM is not a SWID tag with one signature over all of it")


@lru_cache(maxsize=4)  # a machine's GPUs share their RIMs
def _read_signed(xml: bytes, signer: x509.Certificate) -> Rim:
    tag = _signed_element(xml, signer)
    meta = tag.find(f"{SWID}Meta")
    if meta is None:
        raise InvalidEvidence("the RIM does not say what it is for")
    return Rim(
        chain=chain_of(xml),
        edition=meta.get("edition", ""),
        product=meta.get("product", ""),
        version=meta.get("colloquialVersion", ""),
        measurements=_measurements(tag),
    )


def _signed_element(xml: bytes, signer: x509.Certificate) -> etree._Element:
    # Slow to import. The package comes first, or two threads can deadlock on its modules.
    import signxml  # noqa: F401
    from signxml.algorithms import DigestAlgorithm, SignatureMethod
    from signxml.verifier import SignatureConfiguration, XMLVerifier

    expected = SignatureConfiguration(
        location="./",
        verification_time=signer.not_valid_before_utc,  # `verify` has checked the dates
        signature_methods=frozenset({SignatureMethod.ECDSA_SHA384}),
        digest_algorithms=frozenset({DigestAlgorithm.SHA384}),
    )
    try:
        # `_parse` checks the shape. signxml cannot read its own schema in every locale.
        result = XMLVerifier().verify(
            _parse(xml), x509_cert=signer, expect_config=expected, validate_schema=False
        )
    except Exception:  # on malformed signatures signxml lets out lxml's errors and built-in ones
        raise InvalidEvidence("the RIM's signature does not match its contents") from None
    if isinstance(result, list) or result.signed_xml is None:
        raise InvalidEvidence("the RIM's signature does not cover one XML element")
    return result.signed_xml


def _measurements(tag: etree._Element) -> dict[int, list[bytes]]:
    active: dict[int, list[bytes]] = {}
    for resource in tag.iterfind(f"{SWID}Payload/{SWID}Resource"):
        if resource.get("active", "").lower() == "false":
            continue
        try:
            index, size, count = (
                int(resource.attrib[n]) for n in ("index", "size", "alternatives")
            )
            values = [bytes.fromhex(str(resource.attrib[f"{HASH}{n}"])) for n in range(count)]
        except KeyError, ValueError:
            raise InvalidEvidence("the RIM has a malformed measurement") from None
        if index in active or {len(value) for value in values} != {size}:
            raise InvalidEvidence(
                f"the RIM's measurement {index} is repeated, or of the wrong size"
            )
        active[index] = values
    if not active:
        raise InvalidEvidence("the RIM has no active measurement")
    return active
