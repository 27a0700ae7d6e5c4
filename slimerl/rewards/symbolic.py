"""math-verify, with no time limit of its own: only processes that can be killed import this."""

import logging

from math_verify import LatexExtractionConfig, parse, verify

for name in ("math_verify.parser", "math_verify.grader"):  # they warn that the limit is off
    logging.getLogger(name).setLevel(logging.ERROR)


def equivalent(answer: str, expected: str, boxed: bool) -> bool:
    """`answer` is the content of a box, or else prose to find an answer in."""
    found = _expression(answer) if boxed else parse(answer, parsing_timeout=0)
    return bool(verify(_expression(expected), found, timeout_seconds=0))


def _expression(latex: str) -> list[object]:
    config = [LatexExtractionConfig(boxed_match_priority=0)]
    return parse(f"\\boxed{{{latex}}}", config, extraction_mode="first_match", parsing_timeout=0)


equivalent("x + 1", r"\frac{1}{2}", True)  # the first parse is slow, and belongs to a worker's start-up
