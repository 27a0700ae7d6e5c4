"""Every option, in sections by topic."""

from collections.abc import Collection, Iterator
from typing import Any

from pydantic.fields import FieldInfo

from slimerl.config.options.base import Options
from slimerl.config.options.rollout import (
    AgentOptions,
    DataOptions,
    EngineOptions,
    EvalOptions,
    RewardOptions,
    SamplingOptions,
    WeightOptions,
)
from slimerl.config.options.run import (
    ClusterOptions,
    DebugOptions,
    FaultOptions,
    PluginOptions,
    TrackingOptions,
)
from slimerl.config.options.training import (
    AlgorithmOptions,
    BatchOptions,
    CheckpointOptions,
    LoraOptions,
    ModelOptions,
    OptimizerOptions,
    ParallelOptions,
)


class Config(Options):
    """What the user asked for. Nothing rewrites it: what follows from it is in the Plan."""

    model: ModelOptions
    lora: LoraOptions
    data: DataOptions
    batch: BatchOptions
    sampling: SamplingOptions
    reward: RewardOptions
    agent: AgentOptions
    algorithm: AlgorithmOptions
    optimizer: OptimizerOptions
    evaluation: EvalOptions
    checkpoint: CheckpointOptions
    cluster: ClusterOptions
    parallel: ParallelOptions
    engine: EngineOptions
    weights: WeightOptions
    faults: FaultOptions
    plugins: PluginOptions
    tracking: TrackingOptions
    debug: DebugOptions

    server_flags: dict[str, tuple[str, ...]] = {}
    """--sglang-X flags: X, with dashes, and its values."""
    unset_server_flags: tuple[str, ...] = ()
    """Those that a YAML file or a keyword set to false or null. They only have to exist."""
    model_flags: dict[str, tuple[str, ...]] = {}
    """Megatron's architecture flags in the same form, to be checked against config.json."""
    plugin_values: dict[str, Any] = {}
    """The keys of --custom-config-path that are not options."""
    notes: tuple[str, ...] = ()
    """What to tell the user about flags that were accepted but are not needed."""

    def flat(self) -> dict[str, Any]:
        """Options by name, as JSON values. Secrets are masked."""
        values = self.model_dump(mode="json")
        return {name: values[section][name] for section, name, _ in declared_options()}

    def changed(self) -> set[str]:
        """The options that differ from their defaults."""
        return {
            name
            for section, name, field in declared_options()
            if getattr(getattr(self, section), name) != field.default
        }

    def server_settings(self) -> dict[str, Any]:
        """The --sglang-X flags under SGLang's own names for them."""
        return {name.replace("-", "_"): " ".join(words) or True for name, words in self.server_flags.items()}

    def replayed(self, rollout_id: int) -> str:
        return str(self.debug.load_debug_rollout_data).replace("{rollout_id}", str(rollout_id))

    def with_options(self, values: dict[str, Any]) -> "Config":
        """A copy, as if these had been given too."""
        sections = {}
        for name, kind in SECTIONS.items():
            if own := {option: values[option] for option in values.keys() & kind.model_fields}:
                sections[name] = getattr(self, name).model_copy(update=own)
        return self.model_copy(update=sections)

    def without(self, names: Collection[str]) -> "Config":
        """A copy, as if these had not been given."""
        sections = {}
        for name, kind in SECTIONS.items():
            section = getattr(self, name)
            sections[name] = kind.model_construct(
                **{x: getattr(section, x) for x in section.model_fields_set if x not in names}
            )
        return self.model_copy(update=sections)

    def given(self, name: str) -> bool:
        return any(name in getattr(self, section).model_fields_set for section in SECTIONS)


SECTIONS: dict[str, type[Options]] = {
    name: field.annotation  # type: ignore[misc]
    for name, field in Config.model_fields.items()
    if field.is_required()
}


def declared_options() -> Iterator[tuple[str, str, FieldInfo]]:
    """Each option's section, name and declaration."""
    for section, options in SECTIONS.items():
        for name, field in options.model_fields.items():
            yield section, name, field


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
