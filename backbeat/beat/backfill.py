"""Choosing the past slots that a backfill runs."""

from itertools import islice

from backbeat.beat import slots
from backbeat.beat.book import Book
from backbeat.beat.declare import refusal
from backbeat.beat.plan import PAUSED, Plan
from backbeat.beat.records import Job, task_id_of
from backbeat.beat.timetable import Timetable


def choose(book: Book, plan: Plan, table: Timetable, first: int, last: int, force: bool) -> dict[int, bool]:
    """The slots to run, oldest first, each with whether it may have been sent before."""
    job = plan.edit()
    found = [*islice(table.between(first, min(last, plan.now)), slots.MOST_OWED + 1)]
    if len(found) > slots.MOST_OWED:
        raise refusal(job.name, f"that span holds more than {slots.MOST_OWED} slots; backfill it in parts")
    ids = {slot: task_id_of(plan.app_name, job.name, slot) for slot in found}
    sent = book.read(runs=ids.values()).runs
    doubtful = _beyond_history(book, job, [slot for slot in found if ids[slot] not in sent])
    if doubtful and not force:
        raise refusal(
            job.name,
            f"{len(doubtful)} of those slots, from {table.local(min(doubtful))} to {table.local(max(doubtful))}, "
            "are no longer in its history and may have succeeded. Narrow the span, or run them anyway with --force",
        )
    if found and job.next is not None and job.next <= found[-1]:
        # Beat has not got this far, and must not send these slots as well.
        _account_for_earlier(plan, table, job.next, found[0] - 1)
        job.move_to(table.after(found[-1]))
    settled = {key for key, run in sent.items() if run.outcome == "succeeded" or run.stage not in ("lost", "closed")}
    return {slot: key in sent or slot in doubtful for slot, key in ids.items() if key not in settled}


def _account_for_earlier(plan: Plan, table: Timetable, first: int, last: int) -> None:
    job = plan.edit()
    if job.paused_at is not None:
        slots.pass_until(plan, table, last, "skipped", PAUSED)
        return
    keep_from = table.first_of_last(slots.MOST_OWED, first, last) if job.definition.missed == "all" else last + 1
    slots.pass_until(plan, table, keep_from - 1, "missed", "no beat was alive")
    job.backlog += [(slot, False) for slot in table.between(keep_from, last)]


def _beyond_history(book: Book, job: Job, unrecorded: list[int]) -> set[int]:
    """Those of the slots with no run on record that may have had one."""
    if job.forgotten is None:
        return set()
    doubtful = {slot for slot in unrecorded if job.forgotten[0] <= slot <= job.forgotten[1]}
    for row in book.history(job.name, 0, slots.MOST_OWED) if doubtful else ():
        if not row.was_sent:
            doubtful = {slot for slot in doubtful if not row.slot <= slot <= (row.until or row.slot)}
    return doubtful
