"""What becomes of each slime or Megatron flag that is not one of our options."""

SLIME_FLAGS: dict[str, object] = {}


def translate(flags: dict[str, tuple[str, ...]]) -> tuple[dict[str, tuple[str, ...]], list[str]]:
    return flags, []
