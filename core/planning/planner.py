"""Making a plan: everything about a job that can be known without loading its weights."""

from collections.abc import Callable

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from core.data.prepare import PreparedData
from core.data.vocabulary import fit_vocabulary
from core.engine.sampler import check_can_sample
from core.errors import unsupported
from core.models import sources
from core.models.config import (
    check_same_weights,
    load_config,
    not_for_text,
    own_stop_ids,
    skeleton,
)
from core.models.families import Family
from core.models.loading import embedding_rows, grow_embedding
from core.models.lora import adapter_head, outline_adapter
from core.models.tokenizer import starting_tokenizer
from core.planning import placement, schedule
from core.planning.adapter import check_adapter, check_dropout, outline, settle_quantization
from core.planning.advice import advise
from core.planning.diffusion import DiffusionPlanner
from core.planning.evaluate_job import add_baseline, compare_with_training, with_objective
from core.planning.evaluation import Setting, plan_evaluation
from core.planning.grading import find_reward_models
from core.planning.inheritance import Lineage
from core.planning.learnable import settle_trained_tokens
from core.planning.lineage import resolve_lineage
from core.planning.reading import read_data
from core.planning.thinking import with_thinking_if_needed
from core.protocol.tasks import PendingParent, PlanTask
from core.sizing import precision
from core.sizing.disk import disk_needed, side_bytes
from core.sizing.fitting import check_host_fits, fit, on_fast_path, warn_of_estimate
from core.sizing.memory import Adapter, Load, frozen_bytes, peak_memory
from core.sizing.shape import Shape
from core.spec.hardware import Device
from core.spec.job import Export, JobSpec, TrainingSpec
from core.spec.objective import Objective
from core.spec.plan import Head, Plan, Start, loads_second_model
from core.spec.reinforcement import Online
from core.spec.vocabulary import Vocabulary

Warn = Callable[[str], None]
MAX_WARNINGS = 100


@with_thinking_if_needed
def make_plan(task: PlanTask) -> Plan:
    """Checks what is quick first, and reads the data last."""
    warnings: dict[str, None] = {}
    note: Warn = warnings.setdefault
    spec = JobSpec.model_validate(task.spec)
    device = placement.best_device(spec, task.devices)
    lineage = resolve_lineage(spec, task, note)
    model = _starting_skeleton(lineage.start, task)
    spec = with_objective(spec, lineage.start.head, task)
    tokenizer = starting_tokenizer(lineage.start)
    spec = _resolve_settings(spec, lineage, model, tokenizer, device, note)
    check_adapter(spec, lineage.start, model, device)
    strategies = placement.strategies(spec, device)
    reward_models = {}
    if isinstance(spec.objective, Online):
        check_can_sample(model)
        reward_models = find_reward_models(spec.objective.graders, task, "algorithm.graders")
    masks = None
    if lineage.start.head == "masks":
        masks = DiffusionPlanner(spec, lineage.start, embedding_rows(model), tokenizer, task.parent)
    family = masks.family if masks else None
    vocabulary = _fit_vocabulary(spec, lineage.start, model, tokenizer, family, task, note)
    if masks:
        masks.check(vocabulary)
    shape = Shape.of(model)
    if shape.activations.refuses_text:
        raise not_for_text(lineage.start.base, model, f"it raises {shape.activations.trace_error}")
    data = read_data(spec, tokenizer, vocabulary, task, note, masks.reply_length if masks else None)
    settle_trained_tokens(vocabulary, spec, lineage.start, model, tokenizer, data, note)
    denoiser = masks.finish(spec, vocabulary, data.reply_length, note) if masks else None
    lora, adapter = outline(spec, lineage.start, model, vocabulary.trained_token_ids, note)

    load = _load(spec, lineage.start, adapter, data, device, list(reward_models.values()))
    load = fit(shape, load, _sized_as(spec), device, strategies)
    spec.resources = spec.resources.model_copy(update={"strategy": load.strategy})
    check_host_fits(spec, shape, device)
    warn_of_estimate(shape, load, device, note)
    steps = _resolve_steps(spec, data, load)
    memory, side = peak_memory(shape, load), side_bytes(lineage.start, model, tokenizer)
    plan = Plan(
        **dict(data.summary),
        spec=spec,
        start=lineage.start,
        vocabulary=vocabulary,
        reward_models=reward_models,
        diffusion=denoiser,
        steps=steps,
        sampled_at_once=load.sampled_at_once or None,
        parameters=shape.parameters,
        trainable_parameters=lora.trainable_parameters if lora else shape.text_parameters,
        lora=lora,
        dtype=spec.dtype,
        export_dtype=spec.export_dtype,
        attention=spec.attention,
        device=precision.device_needs(device, load, memory),
        memory_bytes=memory,
        disk_bytes=disk_needed(spec, lineage.start, shape, load, steps, side, task),
        warnings=[],
    )
    plan_evaluation(plan, data.held_out, Setting(task, model, tokenizer, shape, load, device, note))
    plan.warnings = [*list(warnings)[:MAX_WARNINGS], *advise(plan)]
    plan.warnings += compare_with_training(plan, task)
    add_baseline(plan, task, make_plan)
    if task.output:
        tokenizer.save_pretrained(task.output / "tokenizer")
    return plan


def _skeleton(start: Start, head: Head) -> PreTrainedModel:
    return skeleton(start.base, load_config(start.base, start.config_overrides), head)


def _starting_skeleton(start: Start, task: PlanTask) -> PreTrainedModel:
    """The base's skeleton, with the embedding as large as the parent's."""
    model = _skeleton(start, start.head)
    if start.config_overrides:
        check_same_weights(skeleton(start.base, load_config(start.base, {}), start.head), model)
    if start.adapter:
        folder = sources.with_weights(start.adapter)
        wrapped = outline_adapter(_skeleton(start, adapter_head(folder, start.base)), folder)
        grow_embedding(model, wrapped.config.get_text_config().vocab_size)
    if isinstance(task.parent, PendingParent):
        grow_embedding(model, task.parent.plan.vocabulary.embedding_rows)
    return model


def _resolve_settings(
    spec: JobSpec,
    lineage: Lineage,
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    device: Device,
    note: Warn,
) -> JobSpec:
    dtype = precision.choose_dtype(spec, device, note)
    precision.check_optimizer(spec, device)
    precision.check_offloading(spec, device)
    check_dropout(spec, lineage.lora, note)
    exports: list[Export] = ["adapter", "merged"] if lineage.lora else ["merged"]
    if not set(spec.exports or []) <= set(exports):
        raise unsupported("exports", 'This job trains no adapter. Export "merged" alone.')
    length = schedule.max_length(spec, model.config, tokenizer)
    training = {"max_length": length}
    if spec.trains:
        training["fast_path"] = precision.choose_fast_path(spec, model, length, note)
        training |= precision.without_checkpointing(spec, model)
    resolved = {
        "lora": lineage.lora,
        "quantization": settle_quantization(lineage.quantization, lineage.start, model, note),
        "dtype": dtype,
        "export_dtype": dtype if spec.export_dtype == "auto" else spec.export_dtype,
        "attention": precision.choose_attention(spec, model, dtype, device),
        "exports": None if spec.evaluates else sorted(set(spec.exports or exports)),
        "training": spec.training.model_copy(update=training),
    }
    return spec.model_copy(update=resolved)


def _fit_vocabulary(
    spec: JobSpec,
    start: Start,
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    family: Family | None,
    task: PlanTask,
    note: Warn,
) -> Vocabulary:
    stops = own_stop_ids([source for source in (start.adapter, start.base) if source], model.config)
    if isinstance(task.parent, PendingParent):
        stops = task.parent.plan.vocabulary.stop_ids
    vocabulary = fit_vocabulary(
        tokenizer, spec, embedding_rows(model), stops, note, start.head, family
    )
    if start.adapter_use == "train" or not spec.trains:
        setting = "added_tokens" if spec.added_tokens else "special_tokens"
        if vocabulary.added_tokens and spec.evaluates:
            raise unsupported(
                "chat_template" if spec.chat_template else setting,
                f"The model lacks the token {vocabulary.added_tokens[0]}, and an evaluation trains "
                "none. Use the model's own template and tokens.",
            )
        if vocabulary.added_tokens:
            raise unsupported(
                setting,
                f"The adapter in `model` cannot learn new tokens ({vocabulary.added_tokens[0]}). "
                'Merge it as it is ("algorithm": "merge"), and start from that job.',
            )
        if vocabulary.trained_token_ids and spec.trains:
            note(
                f"The base does not stop on {vocabulary.terminator}, and the adapter does not "
                "train that token's embedding, so the model may be slow to learn to stop."
            )
        vocabulary.trained_token_ids = []
    grow_embedding(model, vocabulary.embedding_rows)
    return vocabulary


def _load(
    spec: JobSpec,
    start: Start,
    adapter: Adapter | None,
    data: PreparedData,
    device: Device,
    reward_models: list[Start],
) -> Load:
    assert spec.dtype != "auto" and spec.attention != "auto"
    algorithm = spec.algorithm
    answers = algorithm.group_size if isinstance(algorithm, Online) else 0
    load = Load(
        kind=device.kind,
        dtype=spec.dtype,
        attention=spec.attention,
        quantization=spec.quantization,
        adapter=adapter,
        optimizer=spec.training.optimizer,
        checkpointing=False,
        has_flash_kernel=device.capability >= precision.AMPERE and spec.dtype != "float32",
        tokens=data.padded_batch_tokens,
        batch_tokens=data.padded_batch_tokens,
        longest=data.longest_sequence,
        rows_together=spec.objective.rows_together if spec.objective else 1,
        maskable_share=data.maskable_share,
        reference="model" if loads_second_model(spec, start) else spec.reference and "adapter",
        reward_model_bytes=sum(
            frozen_bytes(
                Shape.of(_skeleton(model, "score")), spec.dtype, model.adapter_quantization
            )
            for model in reward_models
        ),
        sampled_at_once=answers * spec.training.batch_size,
        devices=spec.resources.devices,
    )
    return on_fast_path(load, data.sharing) if spec.trains and spec.training.fast_path else load


def _sized_as(spec: JobSpec) -> TrainingSpec:
    if spec.evaluates:  # the nearest to keeping no activations
        return spec.training.model_copy(update={"activation_checkpointing": True})
    return spec.training


def _resolve_steps(spec: JobSpec, data: PreparedData, load: Load) -> int:
    """Fills in what the spec leaves open about a step, and returns their number."""
    if isinstance(spec.algorithm, Objective):
        rows = data.summary.rows
        spec.training = schedule.resolve_training(spec.training, spec.algorithm, rows, load)
        return schedule.count_steps(spec.training, rows)
    if spec.evaluates:
        spec.training.micro_batch_tokens = spec.training.micro_batch_tokens or load.tokens
    return 0
