"""Reads the rows of a run's prompt sets, and checks that each set can be generated and scored."""

from dataclasses import replace
from typing import Any

from slimerl.agents.runner import check_agent
from slimerl.compat.plugins import check_plugin
from slimerl.config.hub import local_folder
from slimerl.config.options import Config
from slimerl.config.sets import SetSpec
from slimerl.data.chat_format import TemplateFormat
from slimerl.data.images import ImageReader
from slimerl.data.prompts import Prompts, overlap
from slimerl.data.records import Record
from slimerl.data.rows import BadRow
from slimerl.launch.prompt_sets import Sets
from slimerl.plan.plan import Plan
from slimerl.rewards.builtin import check_label
from slimerl.rewards.labels import LabelError
from slimerl.rewards.named import check_builtin
from slimerl.rollout.agent_episode import agents_among
from slimerl.rollout.sets import LoadedSet, RunSets
from slimerl.task_sets.driver import list_tasks
from slimerl.types.environment import PromptForm
from slimerl.types.errors import UsageError, log

ENGINE_MARGIN = 8  # SGLang refuses a prompt that comes this close to the end of the context
NEED_NO_LABEL = ("random", "remote_rm", "gpqa", "judge")
SPARE_TASKS = 2  # an endless task set gives this many tasks for each planned draw, as some are dropped


def reads_training_rows(config: Config, plan: Plan, sets: Sets) -> bool:
    """Tell whether the run reads its training prompts itself."""
    left_to_a_plugin = config.plugins.data_source_path or config.data.disable_rollout_global_dataset
    return sets.limits.has_prompts and plan.source != "replay" and not left_to_a_plugin


def validates(plan: Plan, sets: Sets) -> bool:
    """Tell whether the run computes SFT's loss on its evaluation sets."""
    return plan.source == "supervised" and any(not held_out.spec.task_set for held_out in sets.evaluation)


def open_sets(config: Config, plan: Plan, sets: Sets, tokenizer: Any) -> RunSets:
    """Check the sets' functions, and return the sets with the rows that this run uses."""
    opener = _SetOpener(config, plan, tokenizer)
    opener.check_functions([sets.of_flags, *sets.training, *sets.evaluation])
    training = sets.training
    if reads_training_rows(config, plan, sets):
        training = [opener.open(prompt_set) for prompt_set in training]
    evaluation = []
    if plan.generation:
        evaluation = [opener.open(held_out) for held_out in sets.evaluation]
    elif validates(plan, sets):  # a task set has no answers to score
        evaluation = [opener.open(held_out) for held_out in sets.evaluation if not held_out.spec.task_set]
    for held_out in evaluation:
        _warn_of_overlap(held_out, training)
    return RunSets(sets.of_flags, training, evaluation)


def _name_of_rows(spec: SetSpec) -> str:
    if spec.task_set:
        return spec.task_set.title
    return "prompt_data" if spec.from_flags else f"{spec.title}: rows"


def _warn_of_overlap(held_out: LoadedSet, training: list[LoadedSet]) -> None:
    assert held_out.prompts
    shared = sum(
        overlap(prompt_set.prompts, held_out.prompts) for prompt_set in training if prompt_set.prompts
    )
    if shared:
        log.warning(f"{shared} prompts of {held_out.spec.title} also occur in the training set")


def _warn_of_unread_labels(spec: SetSpec, prompts: Prompts) -> None:
    """Warn if the rows seem to have labels that are not read. Only the user knows if they are needed."""
    if spec.data.label_key or spec.task_set:
        return
    column = prompts.likely_label_column()
    if column:
        log.warning(
            f"{spec.title} has the column {column!r}, but its samples get no label. "
            f"If a reward or an agent needs one, name the column with {_label_option(spec)}"
        )


def _label_option(spec: SetSpec) -> str:
    return "--label-key" if spec.from_flags else f"label_key for {spec.title}"


class _SetOpener:
    """Checks sets and reads their rows. Without a tokenizer, as in some dry runs, no row is rendered."""

    def __init__(self, config: Config, plan: Plan, tokenizer: Any) -> None:
        self._config = config
        self._plan = plan
        self._tokenizer = tokenizer

    def check_functions(self, sets: list[LoadedSet]) -> None:
        """Load slime's functions, and try each agent in a process of its own."""
        for prompt_set in sets:
            for option in ("custom_rm_path", "custom_generate_function_path"):
                path = getattr(prompt_set.spec, option)
                if path:
                    check_plugin(option, path)
        if not self._plan.generation:
            return
        for agent in agents_among(prompt_set.environment for prompt_set in sets):
            check_agent(agent.program)
        for prompt_set in sets:
            if self._tokenizer and prompt_set.environment.prompt_form is PromptForm.AS_WRITTEN:
                # This raises if the chat template cannot serve a conversation.
                TemplateFormat(self._tokenizer, prompt_set.spec.data.apply_chat_template_kwargs, frozenset())

    def open(self, loaded: LoadedSet) -> LoadedSet:
        self._check_against_the_model(loaded.spec)
        spec = self._with_tasks_as_rows(loaded.spec)
        by_builtin = self._is_scored_by_builtin(spec)
        checks_labels = by_builtin and not loaded.environment.may_set_label
        room = self._room(spec)
        prompts = Prompts(
            spec.data,
            self._tokenizer,
            max_prompt_len=min(spec.max_prompt_len or room, room),
            supervised=self._plan.source == "supervised",
            form=self._prompt_form(loaded),
            evaluation=spec.held_out,
            images=self._image_reader(spec),
            rows=spec.rows,
            rows_name=_name_of_rows(spec),
            check_record=(lambda record: self._check_label(spec, record)) if checks_labels else None,
        )
        if by_builtin:
            self._check_builtin_rewards(loaded, prompts)
        if self._plan.generation and (spec.held_out or not self._config.algorithm.pure_distillation):
            _warn_of_unread_labels(spec, prompts)
        # The returned spec leaves out a task set's rows, since `prompts` has its own copy.
        return replace(loaded, spec=replace(loaded.spec, data=spec.data), prompts=prompts)

    def _with_tasks_as_rows(self, spec: SetSpec) -> SetSpec:
        """Return the set with its task set's tasks as its rows. Any other set is returned as it is."""
        if not spec.task_set:
            return spec
        if not self._plan.generation:
            raise UsageError(f"{spec.task_set.title} needs the model to act, but this mode samples nothing")
        batch = self._config.batch
        draws = None
        if batch.num_rollout is not None and not spec.held_out:
            per_rollout = max(
                batch.rollout_batch_size or 1, self._config.sampling.over_sampling_batch_size or 1
            )
            draws = SPARE_TASKS * max(batch.num_rollout, 1) * per_rollout
        listing = list_tasks(spec.task_set, self._config, draws=draws)
        data = spec.data
        if listing.is_endless:
            # Without shuffling, a longer run only adds rows at the end, so its checkpoints still resume.
            data = data.model_copy(update={"rollout_shuffle": False})
            log.info(f"{spec.task_set.title} has no end, so its tasks are taken in their own order")
        return replace(spec, rows=listing.rows, data=data)

    def _check_against_the_model(self, spec: SetSpec) -> None:
        model = self._plan.model
        for token in spec.sampling.get("stop_token_ids", ()):
            if token >= model.vocab:
                raise UsageError(f"{spec.title} stops at {token}, which is outside the model's vocabulary")
        if spec.max_context_len and spec.max_context_len > model.longest_context:
            raise UsageError(
                f"{spec.title} has a context above the model's {model.longest_context} positions"
            )

    def _room(self, spec: SetSpec) -> int:
        """Return the most tokens that a prompt can have, and still get a reply."""
        plan = self._plan
        if plan.source == "supervised":
            return spec.max_context_len or plan.max_context
        if spec.max_context_len:
            return spec.max_context_len - 1
        return min(plan.max_context - 1, plan.model.longest_context - ENGINE_MARGIN)

    def _prompt_form(self, loaded: LoadedSet) -> PromptForm:
        if self._config.plugins.rollout_function_path:
            return PromptForm.ANY
        return loaded.environment.prompt_form if self._plan.generation else PromptForm.RENDERED

    def _image_reader(self, spec: SetSpec) -> ImageReader | None:
        if not spec.data.multimodal_keys:
            return None
        if not self._config.data.multimodal_keys:
            raise UsageError(f"{spec.title} has images, so the run needs --multimodal-keys too")
        vision = self._plan.model.vision
        if not vision:
            return None
        folder = local_folder(self._config.model.hf_checkpoint, weights=False)
        return ImageReader(vision, folder, self._tokenizer)

    def _is_scored_by_builtin(self, spec: SetSpec) -> bool:
        config = self._config
        if spec.task_set:
            return False
        if not self._plan.generation or config.plugins.rollout_function_path or spec.has_own_reward(config):
            return False
        if spec.held_out:
            return not config.plugins.eval_function_path
        return not config.algorithm.pure_distillation

    def _rm_type(self, spec: SetSpec, row_rm_type: Any) -> str | None:
        rm_type = spec.metadata_overrides.get("rm_type") or spec.rm_type or row_rm_type
        return str(rm_type) if rm_type else self._config.reward.rm_type

    def _check_label(self, spec: SetSpec, record: Record) -> None:
        metadata = (record.metadata or {}) | spec.metadata_overrides
        rm_type = self._rm_type(spec, metadata.get("rm_type"))
        if rm_type is None or record.label is None:
            return
        check_builtin(rm_type, self._config.reward)
        try:
            check_label(rm_type, record.label, metadata)
        except LabelError as error:
            raise BadRow(str(error)) from None

    def _check_builtin_rewards(self, loaded: LoadedSet, prompts: Prompts) -> None:
        """Check that every row has a reward, and the label that this reward needs."""
        spec = loaded.spec
        environment = loaded.environment
        for rm_type in {self._rm_type(spec, row_rm_type) for row_rm_type in prompts.rm_types}:
            if rm_type is None:
                if not environment.may_set_reward and not self._config.algorithm.use_opd:
                    where = "" if spec.from_flags else f" for the set {spec.name}"
                    raise UsageError(f"no reward is set{where}: give --reward or --rm-type")
                continue
            check_builtin(rm_type, self._config.reward)
            needs_labels = not rm_type.endswith(NEED_NO_LABEL) and not environment.may_set_label
            if needs_labels and not spec.data.label_key:
                option = _label_option(spec)
                raise UsageError(f"--rm-type {rm_type} needs labels: name their column with {option}")
