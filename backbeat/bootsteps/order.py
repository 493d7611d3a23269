"""From a set of steps to the one order in which they start."""

from collections.abc import Collection, Iterable
from graphlib import CycleError, TopologicalSorter
from typing import Any

from backbeat.bootsteps.steps import Step, StepReference
from backbeat.exceptions import ImproperlyConfigured
from backbeat.imports import resolve

StepClass = type[Step[Any]]
#: Each step, in start order, with the steps that must start before it.
Graph = dict[StepClass, list[StepClass]]


def load(reference: StepReference, wanted_by: str) -> StepClass:
    step = resolve(reference, f"the step that {wanted_by} names,")
    if not (isinstance(step, type) and issubclass(step, Step)):
        raise ImproperlyConfigured(f"{wanted_by} names {reference!r}, which is not a subclass of bootsteps.Step.")
    return step


def arrange(blueprint: str, references: Iterable[StepReference], outer: Collection[StepClass] = ()) -> Graph:
    """Pull in what the steps require, and sort them. Steps in `outer` count as started already."""
    given = sorted({load(each, f"the {blueprint} blueprint") for each in references}, key=_rank)
    stand_ins = _stand_ins(given)
    started = {*outer, *_stand_ins(outer)}
    needs: dict[StepClass, set[StepClass]] = {}
    waiting: list[tuple[StepClass, StepClass | None]] = [(each, None) for each in given if each not in stand_ins]
    while waiting:
        step, wanted_by = waiting.pop()
        if step not in needs:
            _check_home(step, wanted_by, blueprint)
            needs[step] = {stand_ins.get(each, each) for each in _named(step, step.requires)} - started - {step}
            if step in _named(step, step.requires):
                needs[step].add(step)
            waiting += [(each, step) for each in needs[step]]
    for step in needs:
        for later in _named(step, step.before):
            needs.get(stand_ins.get(later, later), set()).add(step)
    return {step: sorted(needs[step], key=_rank) for step in _sort(needs)}


def _named(step: StepClass, references: Collection[StepReference] | StepReference) -> list[StepClass]:
    listed = [references] if isinstance(references, str | type) else references
    return [load(each, step.label) for each in listed]


def _stand_ins(steps: Iterable[StepClass]) -> dict[StepClass, StepClass]:
    stand_ins: dict[StepClass, StepClass] = {}
    for step in steps:
        if step.replaces is not None:
            replaced = load(step.replaces, step.label)
            if stand_ins.setdefault(replaced, step) is not step:
                raise ImproperlyConfigured(
                    f"Both {stand_ins[replaced].label} and {step.label} replace {replaced.label}: keep one."
                )
    return stand_ins


def _check_home(step: StepClass, wanted_by: StepClass | None, blueprint: str) -> None:
    if step.belongs_to not in (None, blueprint.lower()):
        culprit = wanted_by or step
        relation = f"requires {step.label}, which belongs" if wanted_by else "belongs"
        raise ImproperlyConfigured(
            f"The step {culprit.label} {relation} in the {step.belongs_to} blueprint, not the {blueprint.lower()} "
            f'one. Add {culprit.label} to app.steps["{step.belongs_to}"] instead.'
        )


def _rank(step: StepClass) -> tuple[int, str, str]:
    return (step.last - step.first, step.label, step.name)


def _sort(needs: dict[StepClass, set[StepClass]]) -> list[StepClass]:
    sorter = TopologicalSorter({step: sorted(needs[step], key=_rank) for step in sorted(needs, key=_rank)})
    try:
        sorter.prepare()
    except CycleError as error:
        cycle = " -> ".join(step.label for step in reversed(error.args[1]))
        raise ImproperlyConfigured(f"These steps require each other in a cycle: {cycle}. Remove one link.") from None
    order: list[StepClass] = []
    free: list[StepClass] = []
    while sorter.is_active():
        free = sorted([*free, *sorter.get_ready()], key=_rank)
        order.append(free.pop(0))
        sorter.done(order[-1])
    return order
