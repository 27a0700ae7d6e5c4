"""A label as text, the same whether its file stored a number or a string."""

from decimal import Decimal
from typing import Any


def label_text(label: Any) -> str:
    """A table turns 42 into 42.0 when a neighbour has a fraction, and Python prints 0.00001 as 1e-05."""
    if isinstance(label, float | Decimal):
        text = format(Decimal(str(label)), "f")
        return text.rstrip("0").removesuffix(".") if "." in text else text
    return str(label)
