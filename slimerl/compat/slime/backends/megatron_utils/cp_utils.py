"""Hooks see whole responses under context parallelism too, so there is nothing to gather or to slice."""

from typing import Any


def all_gather_with_cp[T](tensor: T, *lengths_and_layout: Any, **named: Any) -> T:
    return tensor


def slice_log_prob_with_cp[T](log_prob: T, *lengths_and_layout: Any, **named: Any) -> T:
    return log_prob
