"""Keeps or restarts a group that is cut off in one rollout and goes on in a later one."""

from slimerl.types.sample import Group, Sample

# What a sample has before it is generated.
DRAWN_WITH = ["group_index", "index", "prompt", "label", "metadata", "apply_chat_template_kwargs"]
DRAWN_WITH += [
    "generate_function_path",
    "custom_rm_path",
    "source",
    "sampling_params",
    "reward_key",
    "images",
]


def trajectories(group: Group) -> list[Group]:
    """Each one's pieces. Only a finished trajectory has several."""
    found: dict[object, Group] = {}
    for place, sample in enumerate(group):
        is_piece = sample.finished and sample.rollout_id is not None
        found.setdefault(("named", sample.rollout_id) if is_piece else place, []).append(sample)
    return list(found.values())


def resumable(starts: list[Group], results: list[Group]) -> Group:
    """Each sample remembers its origin, since a plug-in may have changed its prompt or its metadata."""
    group = []
    for slot, (start, pieces) in enumerate(zip(starts, results, strict=True)):
        whole = all(piece.finished for piece in pieces)
        if whole or (len(pieces) == 1 and pieces[0].response_length):
            origin = start[0].origin or {"slot": slot, "sample": as_drawn(start[0]).to_dict()}
            for piece in pieces:
                piece.origin = origin
                if not whole:
                    piece.reward = None  # of half a response
            group += pieces
        else:  # nothing to go on from, or cut off among its pieces
            group += start
    return group


def is_older(group: Group, version: int) -> bool:
    return any(min(sample.token_versions, default=version) < version for sample in group)


def restarted(group: Group) -> Group:
    """The group as it was first drawn."""
    fresh: dict[object, Sample] = {}
    for place, (first, *_) in enumerate(trajectories(group)):
        if first.origin:
            fresh["origin", first.origin["slot"]] = Sample.from_dict(first.origin["sample"]).copy()
        else:
            fresh[place] = as_drawn(first)
    for sample in fresh.values():
        sample.group_index = group[0].group_index
    return list(fresh.values())


def mask_earlier_tokens(group: Group) -> None:
    for sample in group:
        if sample.response_length:
            sample.loss_mask = [0] * sample.response_length


def as_drawn(sample: Sample) -> Sample:
    if not sample.response_length:
        return sample.copy()
    return Sample(tokens=sample.prompt_tokens, **{name: getattr(sample, name) for name in DRAWN_WITH})
