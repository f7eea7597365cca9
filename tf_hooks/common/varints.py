"""Numbers as TensorFlow's tables and iterator states store them."""

from __future__ import annotations


def read(content: bytes, start: int, count: int) -> tuple[list[int], int]:
    """Returns numbers that are stored with seven bits to a byte, and where they end."""
    numbers = []
    for _ in range(count):
        number = shift = 0
        while True:
            byte, start = content[start], start + 1
            number, shift = number | (byte & 0x7F) << shift, shift + 7
            if byte < 0x80:
                break
        numbers.append(number)
    return numbers, start
