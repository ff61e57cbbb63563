"""The hash from which the stock plugins, and we, derive names."""

from __future__ import annotations

import sys

# hashlib loads OpenSSL, which costs 8 ms and 4 MB. The built-in module gives the same digests.
try:
    _sha512 = __import__("_sha2" if sys.version_info >= (3, 12) else "_sha512").sha512
except ImportError:
    from hashlib import sha512 as _sha512


def sha512(text: str) -> str:
    return str(_sha512(text.encode(errors="surrogateescape")).hexdigest())
