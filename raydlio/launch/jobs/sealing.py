"""How an order that may hold a secret reaches its job.

Ray keeps a job's packages and command line, so the order is uploaded encrypted. The job then makes
a key pair that never leaves its memory, and the order's key is sent to it under that. What Ray
keeps cannot be read by anyone else, nor by anyone once the job has ended.
"""

from __future__ import annotations

from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

_PADDING = padding.OAEP(padding.MGF1(hashes.SHA256()), hashes.SHA256(), None)
_NONCE = bytes(12)  # Each key is used once.


def seal(order: bytes) -> tuple[bytes, bytes]:
    """Returns the sealed order, and its key."""
    key = AESGCM.generate_key(256)
    return AESGCM(key).encrypt(_NONCE, order, None), key


def wrapped_for(recipient: str, key: bytes) -> str:
    public = serialization.load_pem_public_key(recipient.encode())
    assert isinstance(public, rsa.RSAPublicKey)
    return public.encrypt(key, _PADDING).hex()


class Recipient:
    def __init__(self) -> None:
        self._private = rsa.generate_private_key(65537, 3072)
        form = serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
        self.public = self._private.public_key().public_bytes(*form).decode()

    def open(self, sealed: bytes, wrapped_key: str) -> bytes:
        key = self._private.decrypt(bytes.fromhex(wrapped_key), _PADDING)
        return AESGCM(key).decrypt(_NONCE, sealed, None)
