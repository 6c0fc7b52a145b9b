"""Plans a classifier: which labels its head gets, and what the rows' labels should warn of."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from statistics import median

from core.data.shapes.faults import brief, listed
from core.errors import TuneryError, did_you_mean, unsupported
from core.fixes import propose
from core.models.config import load_config, skeleton
from core.models.labels import SINGLE_LABEL, is_integer, label_ids, label_names, label_overrides
from core.models.loading import embedding_rows, grow_embedding
from core.planning.draft import Draft
from core.spec.data_summary import DataSummary
from core.spec.labels import LabelCount

FEW_ROWS = 5  # for one label
SHOWN_NUMBERS = 5
UNBALANCED = 10  # the commonest label's rows over the median label's, or over the rarest of two


def check_classifier(draft: Draft) -> None:
    """Refuses the settings that only a model which writes text could use."""
    spec = draft.spec
    if draft.start.head != "labels":
        return
    if spec.chat_template or spec.chat_template_args:
        param = "chat_template" if spec.chat_template else "chat_template_args"
        raise unsupported(param, "A classifier reads plain text, with no template. Leave it out.")
    writing = {"graders", "answers", "max_new_tokens", "temperature"}
    for field in spec.evaluation.model_dump(include=writing, exclude_defaults=True):
        if getattr(spec.evaluation, field):
            raise unsupported(
                f"evaluation.{field}",
                "A classifier writes no text, and is measured by accuracy and F1. Leave this out.",
            )
    if spec.best_needs_completions:
        problem = "A classifier writes no text. Use accuracy, macro_f1 or loss."
        raise unsupported("training.keep_best.metric", problem)
    if not spec.trains and (kind := draft.model.config.problem_type) not in SINGLE_LABEL:
        raise unsupported(
            "model",
            f"'{spec.model}' is for {kind.replace('_', ' ')}, and Tunery's classifiers give each "
            "text one label. Choose another model.",
        )


def settle_labels(draft: Draft, summary: DataSummary) -> Draft:
    """Gives the model a head for the job's labels, and lists them in `summary` in its order."""
    if draft.start.head != "labels" or draft.spec.data is None:
        return draft
    found = summary.labels
    labels = _choose(draft, found) if draft.spec.trains else label_names(draft.start)
    ids = label_ids(labels)
    counts = [LabelCount(name=name, id=number) for number, name in enumerate(labels)]
    for each in found:
        if each.name in ids:
            counts[ids[each.name]].train += each.train
            counts[ids[each.name]].eval += each.eval
    unknown = [each for each in found if each.name not in ids]
    summary.labels = counts + unknown
    for row in summary.preview:
        row.label = labels[ids[row.label]] if row.label in ids else row.label
    _check_held_out(draft, labels, unknown, summary)
    warn_of_cut_texts(draft, summary)
    if not (draft.spec.objective and draft.spec.objective.named_labels):
        warn_of_numbers(draft, labels, (each.name for each in found))
    if not draft.spec.trains:
        return draft
    _check_training_rows(draft, counts)
    start = draft.start
    start.config_overrides = start.config_overrides | label_overrides(start, labels)
    model = skeleton(start.base, load_config(start.base, start.config_overrides), start.head)
    grow_embedding(model, embedding_rows(draft.model))
    return replace(draft, model=model)


def warn_of_cut_texts(draft: Draft, summary: DataSummary) -> None:
    if cut := summary.truncation.rows:
        draft.note(
            f"{cut} texts are longer than {draft.spec.training.max_length} tokens "
            "(training.max_length, or the model's context), so the classifier does not read all "
            f"of them. The longest has {summary.lengths.max} tokens."
        )


def warn_of_numbers(draft: Draft, labels: list[str], given: Iterable[str]) -> None:
    """Says how the rows' numbers are read as labels, since their author may have counted in another
    order than the head's."""
    ids = label_ids(labels)
    numbers = sorted((n for n in given if is_integer(n) and n in ids and n not in labels), key=int)
    # transformers names an output LABEL_0 if it has no name, which leaves no doubt.
    read = [f"{n} as {brief(labels[ids[n]])}" for n in numbers if labels[ids[n]] != f"LABEL_{n}"]
    if read:
        shown = ", ".join(read[:SHOWN_NUMBERS]) + " and so on" * (len(read) > SHOWN_NUMBERS)
        draft.note(
            f"Labels that are numbers are read in the order of the classifier's outputs: {shown}. "
            "If they mean something else, write the labels' names in the rows."
        )


def _choose(draft: Draft, found: list[LabelCount]) -> list[str]:
    """Returns the labels that the spec names, the starting classifier's, or else the rows' own."""
    assert draft.spec.objective
    trained = [each.name for each in found if each.train]
    is_numbered = all(map(is_integer, trained))
    of_rows = sorted(trained, key=int) if is_numbered else sorted(trained)
    own = label_names(draft.start) if draft.starts_as_classifier else []
    if named := draft.spec.objective.named_labels:
        _check_listed(named, trained)
    elif own and label_ids(own).keys() >= set(trained):
        return own
    labels = named or of_rows
    if own and labels != own:
        _check_head_can_change(draft, own, labels)
    return labels


def _check_listed(named: list[str], trained: list[str]) -> None:
    ids = label_ids(named)
    if missing := [name for name in trained if name not in ids]:
        fix = f"{did_you_mean(missing[0], named)} Add them, or correct the rows."
        if all(map(is_integer, missing)) and not any(map(is_integer, named)):
            fix = (
                f" Numbers count from 0, so these names stand for 0 to {len(named) - 1}. Correct "
                "the rows' numbers, or write the names in their place."
            )
        raise unsupported(
            "algorithm.labels",
            f"The training rows have labels that are not listed here: {listed(missing)}." + fix,
        )


def _check_head_can_change(draft: Draft, own: list[str], labels: list[str]) -> None:
    """Warns that a classifier's head is replaced, and refuses that if an adapter holds the head."""
    start, objective = draft.start, draft.spec.objective
    if start.adapter_use == "train" and not (objective and objective.named_labels):
        new = [name for name in labels if name not in own]
        raise unsupported(
            "algorithm.labels",
            f"The rows have labels that the classifier in `model` lacks: {listed(new)}. Correct "
            "them or, to train a new head on that classifier's merge, set "
            + propose("algorithm.labels", labels, "algorithm.labels to the rows' labels")
            + ".",
        )
    if start.adapter:
        raise unsupported(
            "model",
            "The adapter holds a head for other labels. Merge it as it is "
            '("algorithm": "merge"), and start from that job.',
        )
    draft.note(
        f"The classifier in `model` has other labels ({listed(own)}), so its head is trained "
        "again for the new ones."
    )


def _check_held_out(
    draft: Draft, labels: list[str], unknown: list[LabelCount], summary: DataSummary
) -> None:
    """Warns of held-out labels that the classifier cannot give, and refuses if all are such."""
    rows, names = sum(each.eval for each in unknown), [each.name for each in unknown]
    if not rows:
        return
    if rows == summary.rows.eval:
        raise TuneryError(
            f"No held-out row has one of the classifier's labels. Their labels are "
            f"{listed(names)}, and the classifier's are {listed(labels)}. Spell them alike, or "
            "name the right column in data.columns.label.",
            code="no_usable_rows",
            param="data.eval",
        )
    draft.note(
        f"{rows} held-out rows have a label that the classifier cannot give, since it is not "
        f"trained on it: {listed(names)}.{did_you_mean(names[0], labels)} They count as wrong."
    )


def _check_training_rows(draft: Draft, counts: list[LabelCount]) -> None:
    trained = [each for each in counts if each.train]
    if len(trained) < 2:
        assert draft.spec.data
        fix = "Add rows with another, or name the right column in data.columns.label."
        if draft.spec.data.max_rows:
            fix = (
                "The file may be sorted by label, and data.max_rows reads only its start. Set "
                + propose("data.max_rows", None)
                + "."
            )
        raise TuneryError(
            f"Every training row has the label {brief(trained[0].name)}, so there is nothing to "
            "tell apart. " + fix,
            code="no_usable_rows",
            param="data.train",
        )
    if rare := [each.name for each in counts if each.train < FEW_ROWS]:
        draft.note(
            f"{len(rare)} of the {len(counts)} labels have fewer than {FEW_ROWS} training rows, "
            f"which is seldom enough to learn them: {listed(rare)}."
        )
    _warn_of_spellings(draft, [each.name for each in trained])
    _warn_of_names_and_numbers(draft, [each.name for each in trained])
    _warn_of_imbalance(draft, [each.train for each in trained])


def _warn_of_spellings(draft: Draft, labels: list[str]) -> None:
    alike = defaultdict(list)
    for name in labels:
        alike[" ".join(name.casefold().replace("_", " ").split())].append(name)
    if names := [name for group in alike.values() if len(group) > 1 for name in group]:
        draft.note(
            f"These labels differ only in case or spacing, and are trained as different ones: "
            f"{listed(names)}. If they mean the same, spell them alike."
        )


def _warn_of_names_and_numbers(draft: Draft, labels: list[str]) -> None:
    """Warns if some rows seem to name the labels that others number, as two sources may."""
    numbers = [name for name in labels if is_integer(name)]
    names = [name for name in labels if not is_integer(name)]
    if len(numbers) > 1 and all(0 <= int(number) < len(names) for number in numbers):
        draft.note(
            f"The labels {listed(numbers)} are trained as other labels than {listed(names)}. If "
            "the numbers stand for the names, list the names in that order in algorithm.labels."
        )


def _warn_of_imbalance(draft: Draft, rows: list[int]) -> None:
    others = sorted(rows)[:-1]
    is_weighted = getattr(draft.spec.algorithm, "class_weights", "none") != "none"
    if max(rows) >= UNBALANCED * median(others) and not is_weighted:
        draft.note(
            f"One label has {max(rows) / sum(rows):.0%} of the training rows, so go by macro F1 "
            "and not by accuracy. To give every label the same weight, set "
            + propose("algorithm.class_weights", "balanced")
            + "."
        )
