"""Turns bytes into choices. Any bytes will do, so that a fuzzer can change them freely."""

import io
from random import Random

_LITERAL = 0xE0  # A byte from here up says that the next one is a character, and any other picks a fragment.


def random_inputs(count, size=256):
    random = Random(0)
    return [random.randbytes(size) for _ in range(count)]


class Draws:
    """Once the bytes run out, every choice is the first."""

    def __init__(self, data):
        self._data = io.BytesIO(data)

    def bytes(self, count):
        return self._data.read(count).ljust(count, b"\0")

    def below(self, end):
        return int.from_bytes(self.bytes(((end - 1).bit_length() + 7) // 8), "little") % end

    def flag(self):
        return bool(self.below(2))

    def pick(self, choices):
        return choices[self.below(len(choices))]

    def several(self, most, draw):
        return [draw() for _ in range(self.below(most + 1))]

    def text(self, fragments, most=8):
        def fragment():
            return chr(self.below(256)) if (byte := self.below(256)) >= _LITERAL else fragments[byte % len(fragments)]

        return "".join(self.several(most, fragment))

    def json(self, text, depth=3):
        """Plain data, whose strings come from calling `text`."""
        kind = self.below(5 if depth else 3)
        if kind == 3:
            return self.several(3, lambda: self.json(text, depth - 1))
        if kind == 4:
            return self.object(text, depth - 1)
        return text() if kind else self.pick([None, True, False, 0, -12, 1.5e300, 2**70])

    def object(self, text, depth=2):
        return dict(self.several(3, lambda: (text(), self.json(text, depth))))
