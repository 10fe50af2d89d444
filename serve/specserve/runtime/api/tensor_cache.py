"""Turns arrays into Triton's tensors, for the public model's responses and for its calls to the engines."""

from typing import Any

from numpy.typing import NDArray

from .wire import Tensors

_LASTING_TENSORS = 256


class TensorCache:
    """Makes Triton's tensors, for one thread.

    A tensor is copied into shared memory once, however often it is sent. So an array that is given again gets the same
    tensor: until `forget_recent`, or for longer if it is read-only, as are the small ones that come in every round.
    """

    def __init__(self, triton: Any) -> None:
        self._make = triton.Tensor
        self._recent: dict[tuple[str, int], tuple[NDArray[Any], Any]] = {}
        self._lasting: dict[tuple[str, int], tuple[NDArray[Any], Any]] = {}

    def convert(self, arrays: Tensors) -> list[Any]:
        tensors = []
        for name, array in arrays.items():
            key = name, id(array)
            if not (known := self._lasting.get(key) or self._recent.get(key)):
                known = (self._recent if array.flags.writeable else self._lasting)[key] = array, self._make(name, array)
            tensors.append(known[1])
        return tensors

    def forget_recent(self) -> None:
        self._recent.clear()
        if len(self._lasting) > _LASTING_TENSORS:
            self._lasting.clear()

    def clear(self) -> None:
        self._recent, self._lasting = {}, {}
