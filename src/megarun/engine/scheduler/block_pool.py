"""The bookkeeping of the KV cache: reference-counted blocks, found again by content."""

import hashlib
from array import array
from collections import OrderedDict


def block_key(previous_key: bytes, token_ids: list[int]) -> bytes:
    """Names a full block by its tokens and all those before them."""
    return hashlib.blake2b(previous_key + array("q", token_ids).tobytes(), digest_size=20).digest()


class BlockPool:
    """A block is untouched, in use, idle (unused, but still findable by its key), or spare."""

    def __init__(self, num_blocks: int, max_idle: int | None = None) -> None:
        """Past `max_idle` idle blocks, one is recycled before untouched memory is."""
        self.num_blocks = num_blocks
        self._max_idle = num_blocks if max_idle is None else max_idle
        self.reset()

    def reset(self) -> None:
        self._num_touched = 0
        self._users: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._spare: list[int] = []
        self._keys: dict[int, bytes] = {}
        self._blocks_by_key: dict[bytes, int] = {}

    @property
    def num_free(self) -> int:
        return self.num_blocks - len(self._users)

    def num_users(self, block: int) -> int:
        return self._users.get(block, 0)

    def allocate(self) -> int:
        assert self.num_free > 0
        if self._spare:
            block = self._spare.pop()
        elif self._num_touched < self.num_blocks and len(self._idle) <= self._max_idle:
            block = self._num_touched
            self._num_touched += 1
        else:
            block, _ = self._idle.popitem(last=False)
            del self._blocks_by_key[self._keys.pop(block)]
        self._users[block] = 1
        return block

    def share(self, blocks: list[int]) -> list[int]:
        for block in blocks:
            if block not in self._users:
                del self._idle[block]
            self._users[block] = self.num_users(block) + 1
        return list(blocks)

    def release(self, blocks: list[int]) -> None:
        # Last first: a prefix is of no use without its start, so the start is recycled last.
        for block in reversed(blocks):
            self._users[block] -= 1
            if self._users[block] > 0:
                continue
            del self._users[block]
            if block in self._keys:
                self._idle[block] = None
            else:
                self._spare.append(block)

    def publish(self, block: int, key: bytes) -> None:
        """Make a full block findable, unless another with the same content already is."""
        if key not in self._blocks_by_key:
            self._blocks_by_key[key] = block
            self._keys[block] = key

    def find(self, key: bytes) -> int | None:
        return self._blocks_by_key.get(key)

    def audit(self, users: dict[int, int]) -> None:
        """Check that no block is lost or in two states, given who should be using which."""
        assert self._users == users
        assert sorted([*self._users, *self._idle, *self._spare]) == list(range(self._num_touched))
        assert {key: block for block, key in self._keys.items()} == self._blocks_by_key
        assert self._idle.keys() <= self._keys.keys()
        assert self._keys.keys().isdisjoint(self._spare)
