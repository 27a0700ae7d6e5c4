"""Grades a multiple-choice answer by its letter."""

import re
import string
from typing import Any

from slimerl.data.labels import label_text

STATED = re.compile(r"(?i:answer|option|choice)(?i:\s+is)?[\s:*$(\[{]{0,12}(?:\\\w{1,8}\{){0,2}\(?([A-Z])\b")
ALONE = re.compile(r"\b(?!I [a-z]|I'|A (?!is\b)[a-z])([A-Z])\b")  # but not the words "I" and "A"


def choice_reward(answer: str, label: Any, metadata: dict[str, Any]) -> float:
    choices = metadata.get("choices") or []
    choices = [_fold(each) for each in (choices.values() if isinstance(choices, dict) else choices)]
    letters = [
        each.upper() for each in metadata.get("valid_letters") or string.ascii_uppercase[: len(choices) or 10]
    ]
    correct = _correct_letter(metadata.get("correct_letter") or label, choices, letters)
    if _fold(answer).upper() in letters:
        return float(_fold(answer).upper() == correct)
    if _fold(answer) in choices:
        return float(choices.index(_fold(answer)) == letters.index(correct))
    for pattern in (STATED, ALONE):
        if found := [letter for letter in pattern.findall(answer) if letter in letters]:
            return float(found[-1] == correct)
    return 0.0


def _correct_letter(label: Any, choices: list[str], letters: list[str]) -> str:
    text = _fold(label)
    if text.upper() in letters:
        return text.upper()
    if text in choices:
        return letters[choices.index(text)]
    if text.isdecimal() and int(text) < len(letters):
        return letters[int(text)]
    raise ValueError(f"the label {label!r:.60} is not one of {', '.join(letters)}, a choice, or its number")


def _fold(value: Any) -> str:
    return " ".join(label_text(value).lower().split()).rstrip(".").strip("()")
