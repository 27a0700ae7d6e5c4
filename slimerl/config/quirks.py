"""Lists the ways in which a family can differ from the others, beyond its shape."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Quirks:
    """What sets a family apart, but does not follow from its shape. Each family's file declares its own.

    The Plan reads these fields, and never tests a family's name. "The engine" is SGLang.
    """

    # Transformer Engine's layers can stand in for ours.
    takes_transformer_engine: bool = False
    # The checkpoint has a multi-token prediction layer, with which the engine can speculate.
    has_draft_layer: bool = False
    # The engine attends past the sliding window, so a sample must end at the window's length.
    engine_ignores_window: bool = False
    # After an update, an engine that we did not start still routes with its first weights.
    engine_has_stale_routers: bool = False
    # An engine that we did not start does not record routed experts under their layer.
    engine_misplaces_routes: bool = False
    # The engine drops the query projection of latent attention, unless q_lora_rank is set.
    engine_needs_query_rank: bool = False
    # The engine refuses FlashInfer's attention.
    engine_refuses_flashinfer: bool = False
    # The engine cannot start with Triton's attention, in whose place our decode attention runs.
    engine_refuses_triton: bool = False
    # The engine can hold the projections in FP8, as the trainer quantises them.
    engine_takes_fp8: bool = True
    # The engine can apply a LoRA adapter to the model's attention.
    engine_takes_adapter: bool = True
    # The engine's layers exchange tokens between the ranks of DP attention.
    engine_has_dp_attention: bool = True
    # The engine's layers can send tokens to their experts by an all-to-all.
    engine_has_all_to_all: bool = True
    # One tensor holds all of a layer's experts, so an update cannot give a rank only its own.
    stacks_experts: bool = False
    # The engine can load unquantised experts when it holds only some of them.
    engine_splits_plain_experts: bool = True
    # The engine leaves out an image's deepstack features where it fuses an all-reduce with the next norm.
    engine_fusion_drops_deepstack: bool = False
    # Each of the engine's TP ranks holds the whole embedding.
    engine_copies_embedding: bool = False
    # The keys are still accurate enough when a KV cache rounds them to FP8.
    keys_fit_fp8: bool = True
    # Why the model is trained on text alone, though it has a vision tower.
    why_text_only: str = ""
    # SGLang's flags that an engine needs on any device.
    engine_flags: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # SGLang's flags that an engine needs on a CPU.
    cpu_engine_flags: dict[str, tuple[str, ...]] = field(default_factory=dict)
