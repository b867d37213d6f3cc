"""A lock-free hash table in a region of a file, shared by many processes.

Each slot has a checksum, so a data race between writers or a partially written slot only causes a miss.
"""

import os

import xxhash

KEY_BYTES, VALUE_BYTES, _CHECKSUM_BYTES = 16, 40, 8
SLOT_BYTES = KEY_BYTES + VALUE_BYTES + _CHECKSUM_BYTES
BUCKET_BYTES = 8 * SLOT_BYTES
_EMPTY_SLOT = bytes(SLOT_BYTES)


class FileHashTable:
    """Maps 16-byte keys to 40-byte values. It never deletes, and drops a key whose bucket is full."""

    def __init__(self, descriptor: int, offset: int, bucket_count: int) -> None:
        self._descriptor, self._offset, self._bucket_count = descriptor, offset, bucket_count

    def _read_bucket(self, key: bytes) -> tuple[int, bytes]:
        bucket_offset = self._offset + int.from_bytes(key[:8]) % self._bucket_count * BUCKET_BYTES
        return bucket_offset, os.pread(self._descriptor, BUCKET_BYTES, bucket_offset).ljust(
            BUCKET_BYTES, b"\0"
        )

    def get(self, key: bytes) -> bytes | None:
        _, bucket = self._read_bucket(key)
        if (slot_offset := bucket.find(key)) % SLOT_BYTES:
            return None
        slot = bucket[slot_offset : slot_offset + SLOT_BYTES]
        payload, checksum = slot[:-_CHECKSUM_BYTES], slot[-_CHECKSUM_BYTES:]
        return payload[KEY_BYTES:] if xxhash.xxh3_64_digest(payload) == checksum else None

    def put(self, key: bytes, value: bytes) -> bool:
        """Stores `value` under `key`. Returns False if the bucket is full."""
        bucket_offset, bucket = self._read_bucket(key)
        for slot_offset in range(0, BUCKET_BYTES, SLOT_BYTES):
            if bucket.startswith((key, _EMPTY_SLOT), slot_offset):
                slot = key + value.ljust(VALUE_BYTES, b"\0")
                os.pwrite(self._descriptor, slot + xxhash.xxh3_64_digest(slot), bucket_offset + slot_offset)
                return True
        return False
