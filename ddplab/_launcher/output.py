"""What a rank printed. Of a flood, only the start and the end are kept."""

import codecs

KEPT = 1 << 19  # bytes at each end


class Output:
    def __init__(self) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")
        self._decoders = [decoder(errors="replace"), decoder(errors="replace")]
        self._head = bytearray()
        self._tail = bytearray()
        self._dropped = 0

    def add(self, stream: int, data: bytes) -> str:
        """Keep a chunk of standard output (0) or error (1), and return its text."""
        text = self._decoders[stream].decode(data)
        encoded = text.encode()
        room = KEPT - len(self._head)
        self._head += encoded[:room]
        self._tail += encoded[room:]
        if (excess := len(self._tail) - KEPT) > 0:
            del self._tail[:excess]
            self._dropped += excess
        return text

    def __str__(self) -> str:
        gap = f"\n[ddplab left out {self._dropped:,} bytes here]\n" if self._dropped else ""
        return (self._head + gap.encode() + self._tail).decode(errors="ignore")
