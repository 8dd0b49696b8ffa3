"""Where collateral comes from: the vendors, mirrors of their services, or a folder."""

from pathlib import Path
from typing import Annotated

from pydantic import Field, StringConstraints

from keyturn_attestation.claims import Document

# Plain HTTP will do, since every answer is signed.
Url = Annotated[str, StringConstraints(pattern=r"^https?://[^\s/?#]+(/[^\s?#]*)?$")]


class CollateralSettings(Document):
    folder: Annotated[Path, Field(strict=False)] | None = None  # if set, nobody is contacted
    amd_kds: Url = "https://kdsintf.amd.com"
    intel_pcs: Url = "https://api.trustedservices.intel.com"
    nvidia_rim: Url = "https://rim.attestation.nvidia.com"
    nvidia_ocsp: Url = "https://ocsp.ndis.nvidia.com"
