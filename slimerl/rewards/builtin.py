"""The values of --rm-type. Each finds an answer in the response, and grades it."""

import re
import string
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from slimerl.rewards.choices import choice_reward
from slimerl.rewards.maths import last_boxed, math_reward
from slimerl.types.errors import UsageError, suggestion
from slimerl.types.labels import label_text

type Reward = float | dict[str, Any]

# Responses keep their special tokens. The Scorer removes its model's; this is for a caller with no tokenizer.
END_OF_TURN = re.compile(r"(<[|\uff5c][^<>\s]{1,40}[|\uff5c]>|</s>|<eos>|<end_of_turn>)\s*$")


class Grader(NamedTuple):
    find: Callable[[str], str]  # the boxed_ prefix replaces this step
    grade: Callable[[str, Any, dict[str, Any]], Reward]  # answer, label, metadata
    symbolic: bool = False  # may never end, so it runs in a worker


def _box(answer: str | None) -> str:
    return f"\\boxed{{{answer}}}" if answer else ""


def _after_thinking(response: str) -> str:
    return response.rpartition("</think>")[2]


def _last_box(response: str) -> str:
    return _box(last_boxed(response))


def _box_after_thinking(response: str) -> str:
    ends = [end for end in ("</think>", "###Response") if end in response]
    return _box(last_boxed(response.rpartition(ends[0])[2])) if ends else ""


def _answer_line(response: str) -> str:
    lines = re.findall(r"(?i)answer\**\s*:[\s*]*([^\n]+)", response[-300:])
    line = lines[-1] if lines else ""
    return _box(last_boxed(line) or line.strip().rstrip(".").strip("*$ "))


def _math(answer: str, label: Any, metadata: dict[str, Any]) -> float:
    return math_reward(answer, label)


def _dapo(answer: str, label: Any, metadata: dict[str, Any]) -> dict[str, Any]:
    right = bool(math_reward(answer, label))
    return {"score": 1.0 if right else -1.0, "acc": right, "pred": last_boxed(answer) or "[INVALID]"}


def _f1(answer: str, label: Any, metadata: dict[str, Any]) -> float:
    if isinstance(label, list | tuple):
        return max((_f1(answer, each, metadata) for each in label), default=0.0)
    given, wanted = _words(answer), _words(label_text(label))
    if given != wanted and any(words in (["yes"], ["no"], ["noanswer"]) for words in (given, wanted)):
        return 0.0
    shared = (Counter(given) & Counter(wanted)).total()
    return 2 * shared / (len(given) + len(wanted)) if shared else 0.0


def _words(text: str) -> list[str]:
    text = re.sub(r"(?<=\d)\.0+\b", "", text.lower())  # 42.0 is 42, not 420
    words = text.translate(str.maketrans("", "", string.punctuation)).split()
    return [word for word in words if word not in ("a", "an", "the")]


GRADERS = {
    "math": Grader(_last_box, _math, symbolic=True),
    "deepscaler": Grader(_box_after_thinking, _math, symbolic=True),
    "dapo": Grader(_answer_line, _dapo, symbolic=True),
    "f1": Grader(str, _f1),
    "gpqa": Grader(_after_thinking, choice_reward),
}
RM_TYPES = (*GRADERS, "random", "remote_rm", "judge")  # the last three compare nothing: the Scorer has them


def check_rm_type(name: str) -> None:
    base = str(name).removeprefix("boxed_")
    if base == "ifbench":
        raise UsageError("--rm-type ifbench is not built in: call its checker from --custom-rm-path")
    if base not in RM_TYPES:
        hint = suggestion(base, RM_TYPES) or f"; choose from {', '.join(RM_TYPES)}"
        raise UsageError(f"unknown --rm-type {name!r}{hint}")


def grade(name: str, response: str, label: Any, metadata: dict[str, Any]) -> Reward:
    grader = GRADERS[name.removeprefix("boxed_")]
    if not name.startswith("boxed_"):
        return grader.grade(grader.find(END_OF_TURN.sub("", response)), label, metadata)
    answer = last_boxed(response) or ""
    return grader.grade(_box(answer) if grader.symbolic else answer, label, metadata)
