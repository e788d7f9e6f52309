"""A least-recently-used cache for an object's attribute. A copy or a pickle of it is empty."""

from collections import OrderedDict
from collections.abc import Callable, Hashable


class Cache[Key: Hashable, Value]:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._values = OrderedDict[Key, Value]()

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return Cache, (self._capacity,)

    def __contains__(self, key: Key) -> bool:
        return key in self._values

    def get(self, key: Key, create: Callable[[Key], Value]) -> Value:
        """Return the value of `key`, which is `create(key)` if it is not cached."""
        if key in self._values:
            self._values.move_to_end(key)
            return self._values[key]
        value = self._values.setdefault(key, create(key))  # Another thread may have set it.
        if len(self._values) > self._capacity:
            self._values.popitem(last=False)
        return value
