"""How an order that may hold a secret reaches its job.

Ray keeps a job's packages and command line, so the order is uploaded encrypted. The job then makes
a key pair that never leaves its memory, and the order's key is sent to it under that. What Ray
keeps cannot be read by anyone else, nor by anyone once the job has ended.
"""

from __future__ import annotations

import os

from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

_PADDING = padding.OAEP(padding.MGF1(hashes.SHA256()), hashes.SHA256(), None)
_NONCE_BYTES = 12


class Seal:
    """A job's own key, for its order and for any output of its that may hold a secret."""

    def __init__(self, key: bytes | None = None) -> None:
        self._key = key or AESGCM.generate_key(256)

    def close(self, content: bytes) -> bytes:
        nonce = os.urandom(_NONCE_BYTES)
        return nonce + AESGCM(self._key).encrypt(nonce, content, None)

    def open(self, sealed: bytes) -> bytes:
        return AESGCM(self._key).decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], None)

    def key_for(self, recipient: str) -> str:
        public = serialization.load_pem_public_key(recipient.encode())
        assert isinstance(public, rsa.RSAPublicKey)
        return public.encrypt(self._key, _PADDING).hex()


class Recipient:
    def __init__(self) -> None:
        self._private = rsa.generate_private_key(65537, 3072)
        form = serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
        self.public = self._private.public_key().public_bytes(*form).decode()

    def seal_of(self, sent_key: str) -> Seal:
        return Seal(self._private.decrypt(bytes.fromhex(sent_key), _PADDING))
