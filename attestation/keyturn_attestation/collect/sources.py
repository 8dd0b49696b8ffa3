"""Where collateral comes from: the vendors, mirrors of their services, or a folder."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from keyturn_attestation.claims import Document

INTEL_PCS = "https://api.trustedservices.intel.com"
INTEL_ROOT_CRL = "https://certificates.trustedservices.intel.com/IntelSGXRootCA.der"

Service = Literal["amd_kds", "intel_pcs", "intel_root_crl", "nvidia_rim", "nvidia_ocsp"]


def _base_url(typed: str) -> str:
    """Plain HTTP will do, since every answer is signed."""
    scheme, _, rest = typed.strip().partition("://")
    if scheme.lower() not in ("http", "https") or rest[:1] in "/:" or set(rest) & set("?#@ "):
        raise ValueError("should be http(s)://HOST[:PORT][/PATH], with no user or query")
    return f"{scheme.lower()}://{rest.rstrip('/')}"


Url = Annotated[str, AfterValidator(_base_url)]


class CollateralSettings(Document):
    folder: Annotated[Path, Field(strict=False)] | None = None  # if set, nobody is contacted
    amd_kds: Url = "https://kdsintf.amd.com"
    intel_pcs: Url = INTEL_PCS
    intel_root_crl: Url | None = None  # default: Intel's, or that of the PCCS at intel_pcs
    nvidia_rim: Url = "https://rim.attestation.nvidia.com"
    nvidia_ocsp: Url = "https://ocsp.ndis.nvidia.com"

    def url(self, service: Service) -> str:
        if url := getattr(self, service):
            return str(url)
        if self.intel_pcs == INTEL_PCS:
            return INTEL_ROOT_CRL
        return f"{self.intel_pcs}/sgx/certification/v4/rootcacrl"
