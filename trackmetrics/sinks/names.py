"""Sanitizes keys for a tracker, and escapes text for tables.

A key segment that breaks a rule is cleaned and suffixed with a digest of the original, so distinct keys stay distinct,
and the result is the same in every process.
"""

import hashlib
import re
from functools import lru_cache

_DIGEST = r"--[0-9a-f]{10}$"
_UNPRINTABLE = r"\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff"
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def compute_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:10]


class KeySanitizer:
    """Sanitizes keys to at most `max_length` characters.

    In each segment, matches of `forbidden` are replaced, and a match of `ambiguous` only adds the digest.
    """

    def __init__(self, forbidden: str, max_length: int, ambiguous: str = _DIGEST) -> None:
        self._ambiguous = re.compile(f"{ambiguous}|{_DIGEST}")
        self._forbidden = re.compile(rf"{forbidden}|[{_UNPRINTABLE}]|^[-=+@. ]|[. ]$")
        self._max_length = max_length
        self.sanitize = lru_cache(maxsize=1 << 15)(self._sanitize)

    def _sanitize(self, key: str) -> str:
        name = "/".join(map(self._sanitize_segment, key.split("/")))
        if len(name) <= self._max_length:
            return name
        suffix = name.rpartition("/")[2]
        suffix = f"--{compute_digest(key)}" + (f"/{suffix}" if len(suffix) <= 20 else "")
        return name[: self._max_length - len(suffix)] + suffix

    def _sanitize_segment(self, segment: str) -> str:
        cleaned = self._forbidden.sub("_", segment)
        if segment and cleaned == segment and not self._ambiguous.search(segment):
            return segment
        prefix = "x" if cleaned[:1] in ("", "_") else ""  # W&B takes a leading underscore for one of its own keys.
        return f"{prefix}{cleaned}--{compute_digest(segment)}"


# Some file systems ignore case, and Windows reserves the names of its devices.
_FILES = KeySanitizer(r"[^a-zA-Z0-9_-]", 120, ambiguous=r"[A-Z]|^(con|prn|aux|nul|com\d|lpt\d)$")


def get_figure_path(key: str, step: int, time: int) -> str:
    """Return a relative path without an extension, which is the same only for a repeated delivery of a figure."""
    return f"{_FILES.sanitize(key)}/step-{step:08d}.{time}"


def get_series_key(key: str, name: str) -> str:
    return f"{key}/{name}" if name else key


def escape_unprintable(text: str) -> str:
    return re.sub(f"[{_UNPRINTABLE}]", lambda match: ascii(match[0])[1:-1], text)


def escape_spreadsheet(text: str) -> str:
    """Keep a spreadsheet from evaluating `text` as a formula."""
    return escape_unprintable(f"'{text}" if text.lstrip(" ").startswith((*_FORMULA_STARTS, "'")) else text)


def escape_markdown(text: str) -> str:
    """Make Markdown show `text` literally inside a table cell."""
    special = r"[\\`*\[\]<>&|~$]|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(special, lambda match: f"&#{ord(match[0])};", escape_unprintable(text))
