"""SHA-384 digests of the keys with which Microsoft signs its confidential VMs' paravisor.

Add a key only on the word of a real HCL report. Microsoft has other keys for confidential
containers, whose customers run at VMPL 0 and could vouch for any TPM key. Family id and image id
do not tell the two apart.
"""

# Guest SVN 10 and later, on Milan and Genoa.
CURRENT_ID_KEY = (
    "942fd93ebde6ea7a96efadeafc60f1c6b3d10e703b1dafd7555b92f7f3d32d0e"
    "006767648cba5b102af3d65756af4177"
)
# Guest SVN 4 to 10, so it admits paravisors from 2023.
FORMER_ID_KEY = (
    "0356215882a825279a85b300b0b742931d113bf7e32dde2e50ffde7ec743ca49"
    "1ecdd7f336dc28a6e0b2bb57af7a44a3"
)
KNOWN_ID_KEYS = [CURRENT_ID_KEY, FORMER_ID_KEY]
