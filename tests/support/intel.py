"""A simulated TDX machine, and Intel's part in its evidence, under a throw-away root."""

import hashlib
import json
import struct
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.utils import decode_dss_signature
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from keyturn_attestation.evidence import TdxEvidence
from keyturn_attestation.verify.certificates import fingerprint

FMSPC = "00806f050000"
CPU_SVN = bytes([7, 7, 2, 2, 3, 1, 0, 3]).ljust(16, b"\0")
PCE_SVN = 11
TDX_SVN = bytes([6, 1, 3]).ljust(16, b"\0")  # the module's SVN and version, then microcode
QE_SVN = 4
QE_SIGNER = hashlib.sha256(b"simulated quoting enclave").digest()
QE_VENDOR = bytes.fromhex("939a7233f79c4ca9940a0db3957f0607")
SEPT_VE_DISABLE = 1 << 28
BODY_SIZES = {2: 584, 3: 648, 4: 885}
LIFETIME = timedelta(days=30)
PARTS = ("tcb_info", "qe_identity", "root_ca_crl", "pck_crl")
SGX_OID = "1.2.840.113741.1.13.1"
SGX_OID_DER = bytes.fromhex("2a864886f84d010d01")
# By register. The last ends as filler does.
EVENTS = [(1, b"firmware"), (2, b"kernel"), (3, b"command line"), (3, b"initrd"), (4, b"app\xff\0")]


class Key:
    """A P-256 key and its certificate. With no issuer, it is a root."""

    def __init__(self, name, issuer=None, ca=False, extensions=()):
        self.key = ec.generate_private_key(ec.SECP256R1())
        self.name = x509.Name.from_rfc4514_string(f"CN=Simulated {name}")
        builder = x509.CertificateBuilder(
            issuer_name=(issuer or self).name,
            subject_name=self.name,
            public_key=self.key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=datetime(2020, 1, 1, tzinfo=UTC),
            not_valid_after=datetime(2049, 1, 1, tzinfo=UTC),
        )
        usage = x509.KeyUsage(not ca, False, False, False, False, ca, ca, False, False)
        for extension in (x509.BasicConstraints(ca, None), usage):
            builder = builder.add_extension(extension, critical=True)
        for extension in extensions:
            builder = builder.add_extension(extension, critical=False)
        self.certificate = builder.sign((issuer or self).key, hashes.SHA256())
        own = self.certificate.public_bytes(Encoding.PEM).decode()
        self.chain = own + (issuer.chain if issuer else "")

    def sign(self, data):
        pair = decode_dss_signature(self.key.sign(data, ec.ECDSA(hashes.SHA256())))
        return b"".join(number.to_bytes(32, "big") for number in pair)

    def crl(self, issued, revoked=()):
        serials = (key.certificate.serial_number for key in revoked)
        builder = x509.CertificateRevocationListBuilder(
            issuer_name=self.name,
            last_update=issued,
            next_update=issued + LIFETIME,
            revoked_certificates=[
                x509.RevokedCertificateBuilder(serial, issued).build() for serial in serials
            ],
        ).add_extension(x509.CRLNumber(1), critical=False)
        return builder.sign(self.key, hashes.SHA256()).public_bytes(Encoding.DER)


class Intel:
    def __init__(self, authority="platform"):
        self.fmspc = FMSPC
        self.root_ca = Key("SGX Root CA", ca=True)
        self.pck_ca = Key(f"SGX PCK {authority.title()} CA", self.root_ca, ca=True)
        self.pck = Key("SGX PCK Certificate", self.pck_ca, extensions=[sgx_extension()])
        self.tcb_signer = Key("SGX TCB Signing", self.root_ca)
        self.attestation_key = Key("attestation key")
        self.root = frozenset({fingerprint(self.root_ca.certificate.public_bytes(Encoding.DER))})
        self.event_log = log_header() + b"".join(event(*entry) for entry in EVENTS)
        values = [sha384(b"simulated firmware"), *[bytes(48)] * 4]
        for index, data in EVENTS:
            values[index] = sha384(values[index] + sha384(data))
        names = ("mrtd", "rtmr0", "rtmr1", "rtmr2", "rtmr3")
        self.registers = {name: value.hex() for name, value in zip(names, values, strict=True)}

    def evidence(self, report_data, collateral=None, **changes):
        """The changes are the quote's."""
        return TdxEvidence(
            quote=self.quote(report_data, **changes),
            collateral=collateral or self.collateral(),
            event_log=self.event_log,
        )

    def quote(
        self,
        report_data,
        *,
        version=4,
        body_type=2,
        vendor=QE_VENDOR,
        attributes=SEPT_VE_DISABLE,
        tdx_svn=TDX_SVN,
        current_tdx_svn=TDX_SVN,
        module_signer=bytes(48),
        module_attributes=0,
        service_tds=bytes(48),
        qe_svn=QE_SVN,
        qe_signer=QE_SIGNER,
        qe_attributes=0x11,
        pck=None,
        chain=None,
        slack=(b"", b""),
    ):
        """`slack` goes after the inner and the outer certification data."""
        mrtd, *rtmrs = map(bytes.fromhex, self.registers.values())
        body = struct.pack(
            "<16s48x48sQQ8x48s144x192s64s16s48s237x",
            *(tdx_svn, module_signer, module_attributes, attributes, mrtd, b"".join(rtmrs)),
            *(report_data, current_tdx_svn, service_tds),
        )[: BODY_SIZES[body_type]]
        signed = struct.pack("<HHI4x16s20x", version, 2, 0x81, vendor)
        signed += body if version == 4 else _typed(body_type, body)

        point = self.attestation_key.key.public_key().public_bytes(
            Encoding.X962, PublicFormat.UncompressedPoint
        )[1:]
        pck, salt = pck or self.pck, bytes(range(32))
        bound = hashlib.sha256(point + salt).digest()
        report = struct.pack("<48xQ72x32s96xHH60x64s", qe_attributes, qe_signer, 2, qe_svn, bound)
        enclave = report + pck.sign(report) + struct.pack("<H", len(salt)) + salt
        enclave += _typed(5, (chain or pck.chain + "\0").encode()) + slack[0]
        signatures = self.attestation_key.sign(signed) + point + _typed(6, enclave) + slack[1]
        return signed + _sized(signatures)

    def collateral(
        self, issued=None, *, status="UpToDate", revoked=(), tcb_info=(), qe_identity=(), **fields
    ):
        """dcap-qvl's JSON. `issued` is a time, or a dict of times for some of PARTS.

        `revoked` lists Keys. `tcb_info` and `qe_identity` change those documents before they are
        signed, by `signer` if given. Other arguments replace the JSON's fields.
        """
        recently = datetime.now(UTC).replace(microsecond=0) - timedelta(hours=1)
        if not isinstance(issued, dict):
            issued = dict.fromkeys(PARTS, issued or recently)
        issued = dict.fromkeys(PARTS, recently) | issued
        signer = fields.pop("signer", self.tcb_signer)
        parts = {
            "pck_crl_issuer_chain": self.pck_ca.chain,
            "root_ca_crl": self.root_ca.crl(issued["root_ca_crl"], revoked).hex(),
            "pck_crl": self.pck_ca.crl(issued["pck_crl"], revoked).hex(),
        }
        for name, document in {
            "tcb_info": _tcb_info(status) | dict(tcb_info),
            "qe_identity": _qe_identity() | dict(qe_identity),
        }.items():
            dates = {
                "issueDate": f"{issued[name]:%Y-%m-%dT%H:%M:%SZ}",
                "nextUpdate": f"{issued[name] + LIFETIME:%Y-%m-%dT%H:%M:%SZ}",
                "tcbEvaluationDataNumber": 20,
            }
            parts[name] = json.dumps(dates | document, separators=(",", ":"))
            parts[f"{name}_signature"] = signer.sign(parts[name].encode()).hex()
            parts[f"{name}_issuer_chain"] = signer.chain
        return json.dumps(parts | fields)


def sgx_extension(cpu_svn=CPU_SVN):
    def der(tag, *parts):
        content = b"".join(parts)
        size = len(content).to_bytes(1 + (len(content) > 255), "big")
        return bytes([tag] if len(content) < 128 else [tag, 0x80 + len(size)]) + size + content

    def field(arcs, tag, *parts):
        return der(0x30, der(6, SGX_OID_DER, bytes(arcs)), der(tag, *parts))

    tcb = [field([2, arc], 2, bytes([svn])) for arc, svn in enumerate([*cpu_svn, PCE_SVN], 1)]
    value = der(
        0x30,
        field([1], 4, bytes(range(16))),  # PPID
        field([2], 0x30, *tcb, field([2, 18], 4, cpu_svn)),
        field([3], 4, bytes(2)),  # PCE id
        field([4], 4, bytes.fromhex(FMSPC)),
        field([5], 10, b"\1"),  # SGX type
    )
    return x509.UnrecognizedExtension(x509.ObjectIdentifier(SGX_OID), value)


def log_header(sizes=((0x0C, 48),)):
    algorithms = b"".join(struct.pack("<HH", *entry) for entry in sizes)
    data = struct.pack("<16s4x4BI", b"Spec ID Event03", 0, 2, 0, 2, len(sizes)) + algorithms + b"\0"
    return struct.pack("<II20x", 1, 3) + _sized(data)


def event(index, data, kind=0x0D, digests=None):
    digests = [(0x0C, sha384(data))] if digests is None else digests
    listed = b"".join(struct.pack("<H", algorithm) + digest for algorithm, digest in digests)
    return struct.pack("<III", index, kind, len(digests)) + listed + _sized(data)


def sha384(data):
    return hashlib.sha384(data).digest()


def _tcb_info(status):
    module = {"mrsigner": "00" * 48, "attributes": "00" * 8, "attributesMask": "FF" * 8}
    tcb = {
        "sgxtcbcomponents": [{"svn": svn} for svn in CPU_SVN],
        "pcesvn": PCE_SVN,
        "tdxtcbcomponents": [{"svn": svn} for svn in (5, 0, *TDX_SVN[2:])],
    }
    return {
        "id": "TDX",
        "version": 3,
        "fmspc": FMSPC.upper(),
        "pceId": "0000",
        "tcbType": 0,
        "tdxModule": module,
        "tdxModuleIdentities": [{"id": "TDX_01", **module, "tcbLevels": _ladder(TDX_SVN[0])}],
        "tcbLevels": [_level(tcb, status)],
    }


def _qe_identity():
    return {
        "id": "TD_QE",
        "version": 2,
        "miscselect": "00000000",
        "miscselectMask": "FFFFFFFF",
        "attributes": "11".ljust(32, "0"),
        "attributesMask": "FBFFFFFFFFFFFFFF".ljust(32, "0"),
        "mrsigner": QE_SIGNER.hex().upper(),
        "isvprodid": 2,
        "tcbLevels": _ladder(QE_SVN),
    }


def _ladder(svn):
    """One SVN down is out of date, two down is revoked, and any lower has no level."""
    statuses = ("UpToDate", "OutOfDate", "Revoked")
    return [_level({"isvsvn": svn - step}, status) for step, status in enumerate(statuses)]


def _level(tcb, status):
    advisories = {} if status == "UpToDate" else {"advisoryIDs": ["INTEL-SA-00000"]}
    return {"tcb": tcb, "tcbDate": "2024-03-13T00:00:00Z", "tcbStatus": status, **advisories}


def _sized(data):
    return struct.pack("<I", len(data)) + data


def _typed(kind, data):
    return struct.pack("<H", kind) + _sized(data)
