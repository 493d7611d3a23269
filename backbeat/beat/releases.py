"""Whose code counts, while several versions of it run: the newest that still has a live beat."""

import logging
import os
import socket

from backbeat.beat import slots
from backbeat.beat.book import BATCH, Book, Change, Conflict, batches
from backbeat.beat.code import Code
from backbeat.beat.instants import SECOND
from backbeat.beat.plan import Plan
from backbeat.beat.records import Job, Presence, Release

logger = logging.getLogger("backbeat.beat")

#: How long a beat counts as alive after its last sign of life.
LEASE = 5 * SECOND
_VERSIONS_KEPT = 100


class Membership:
    """One beat's place among the others. `retired_for` is how long the state of a job that left the code is kept."""

    def __init__(self, book: Book, code: Code, retired_for: int) -> None:
        self._book = book
        self._code = code
        self._retired_for = retired_for
        self.presence = Presence(os.urandom(8).hex(), f"{socket.gethostname()}:{os.getpid()}", code.version)
        self._outranked = False

    def show_life(self, sending: bool) -> tuple[int, Release]:
        """Renew this beat's lease. Returns the store's time, and the release in force."""
        now, release = self._book.now_and_release()
        presence = self.presence
        presence.version, presence.alive_until, presence.stopped = self._code.version, now + LEASE, False
        presence.sending_at = now if sending else presence.sending_at
        self._write_presence()
        return now, release

    def leave(self) -> None:
        if self.presence.alive_until:
            self.presence.alive_until, self.presence.stopped = self._book.now(), True
            self._write_presence()

    def assert_version(self, now: int, release: Release, settled: bool) -> None:
        """Bring the store into line with this beat's code, unless a newer version is alive."""
        mine = self._code.version
        if release.current == mine and release.installed:
            self._outranked = False
            return
        if mine in release.versions and self._is_outranked(release, now, settled):
            return
        if (release.current, release.installed) != (mine, False):
            if mine not in release.versions:
                release.versions = [*release.versions[-_VERSIONS_KEPT:], mine]
            release.current, release.installed = mine, False
            if not self._book.make([_putting(release)]):
                raise Conflict
        self._install(release, now)

    def _is_outranked(self, release: Release, now: int, settled: bool) -> bool:
        newer = release.versions[release.versions.index(self._code.version) + 1 :]
        rivals = [beat for beat in self._book.scan(Presence) if beat.version in newer and not beat.stopped]
        alive = [beat for beat in rivals if beat.alive_until > now]
        if alive and not self._outranked:
            logger.warning("The beat on %s has a newer schedule than this one's, so that is in force.", alive[0].node)
        self._outranked = bool(alive)
        # A lease that lapsed while the store was away says nothing about its holder.
        return bool(alive) or (not settled and any(beat.version == release.current for beat in rivals))

    def _install(self, release: Release, now: int) -> None:
        odd: dict[str, Job] = {}
        names = sorted({*self._book.store.keys(Job.kind), *self._code.names})
        for batch in batches(names):
            while batch := self._install_batch(release, batch, now, odd):
                if self._book.current_release().revision != release.revision:
                    raise Conflict
            if len(names) > BATCH:
                self.show_life(sending=False)
        release.shadowed = [name for name, job in odd.items() if job.owner == "live"]
        release.retired = [name for name, job in odd.items() if job.owner == "code"]
        for name in release.shadowed:
            logger.error("The code's job %r does not run, as a live job has that name. Remove or rename one.", name)
        release.installed = True
        self._book.commit(_putting(release))

    def _install_batch(self, release: Release, names: list[str], now: int, odd: dict[str, Job]) -> list[str]:
        """Returns the names that somebody else changed meanwhile. Adds shadowing and retired jobs to `odd`."""
        stored = self._book.read(jobs=names).jobs
        plans: dict[str, Plan] = {}
        for name in names:
            job = stored.get(name)
            if job is not None and (job.owner == "live") == self._code.has(name):
                odd[name] = job
            try:
                plan = self._align(name, job, now)
            except Exception as error:
                logger.error("The job %r cannot be scheduled: %s. The other jobs go on.", name, error)
                continue
            if plan:
                plan.require(release)
                plans[name] = plan
        made = set(self._book.make(list(plans.values())))
        return [name for name, plan in plans.items() if plan not in made]

    def _align(self, name: str, job: Job | None, now: int) -> Plan:
        code, plan = self._code, Plan(self._book.app_name, job, now)
        if job is not None and job.owner == "live":
            if job.definition.zone != code.zone_name:
                code.redefine(plan.edit(), code.in_own_zone(job.definition), now)
        elif code.has(name):
            was_faulty = job is not None and job.definition.is_faulty
            if (changed := code.as_written(name, job, now)) is not None:
                plan.put(changed)
                if was_faulty and not changed.definition.is_faulty:
                    slots.pass_fault(plan, code.timetable(changed))
        elif job is None:
            pass
        elif job.retired_at is None:
            plan.drop_backlog("the job left the code", asked_for_too=True)
            job.retired_at = now
        elif now - job.retired_at > self._retired_for and job.paused_at is None:
            plan.delete(job)
        return plan

    def _write_presence(self) -> None:
        self.presence.revision = None  # Nobody else writes it.
        self._book.make([_putting(self.presence)])


def _putting(record: Presence | Release) -> Change:
    change = Change()
    change.put(record)
    return change
