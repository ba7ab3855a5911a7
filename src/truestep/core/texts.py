"""When two texts count as the same."""

import hashlib


def digest(text: str) -> int:
    """Digest a text up to case and spacing. Stored runs rely on it."""
    plain = " ".join(text.casefold().split())
    return int.from_bytes(hashlib.blake2b(plain.encode(errors="surrogatepass"), digest_size=8).digest(), "little")
