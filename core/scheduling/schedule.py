"""The scheduling function. docs/reference/queue.md gives its rules, with their reasons.

Waiting jobs are considered in order. Each starts if it fits. Otherwise it reserves the devices that
will be free first, and asks the jobs on them to yield if it has the right to.
"""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from core.protocol.chat import HOST
from core.scheduling.chat_reservations import has_memory_for
from core.scheduling.devices import DeviceState, Obstacles, by_worker, kind_of
from core.scheduling.snapshot import (
    Decision,
    Demand,
    Running,
    Snapshot,
    WaitReason,
    YieldReason,
)

# A wait shorter than this, or than a tenth of the time slice if that is less, is not worth a
# checkpoint and a reload.
BRIEF_SECONDS = 180


def schedule(snapshot: Snapshot, asking: str | None = None) -> Decision:
    """Decides which waiting jobs start and which running jobs yield.

    `asking` is a worker that is known to be awake, so its devices win ties.
    """
    return _Pass(snapshot, asking).decide()


def device_states_after(snapshot: Snapshot, worker: str) -> list[DeviceState]:
    """Returns a worker's devices, with the jobs that run there or are about to start."""
    one_pass = _Pass(snapshot, None)
    one_pass.decide()
    return one_pass.states_of[worker]


class _Exit(NamedTuple):
    """When and why a running job would leave its device. A smaller one is better to wait for."""

    seconds: float
    is_asked: bool = False
    priority: int = 0
    credit: float = 0
    job_id: str = ""
    reason: YieldReason | None = None


_NOBODY = _Exit(-math.inf)


class _Vacancy(NamedTuple):
    last: _Exit
    state: DeviceState
    blockers: list[tuple[_Exit, Running]]


class _Pass:
    def __init__(self, snapshot: Snapshot, asking: str | None) -> None:
        self._snapshot, self._asking, self._decision = snapshot, asking, Decision()
        self._slice = snapshot.policy.time_slice_seconds
        self._brief = min(BRIEF_SECONDS, self._slice / 10)
        self._obstacles = Obstacles(snapshot.offered_devices)
        device_states = {
            offered.device_id: DeviceState(
                offered, snapshot.policy.jobs_per_gpu if offered.device.kind == "cuda" else 1
            )
            for offered in snapshot.offered_devices
        }
        self._states = [state for state in device_states.values() if not state.offered.is_draining]
        self.states_of: dict[str, list[DeviceState]] = defaultdict(list)
        for state in device_states.values():
            self.states_of[state.offered.worker].append(state)
        self._held: Counter[str] = Counter()  # devices that count toward an owner's limit
        self._granted: Counter[str] = Counter()  # devices that count toward an owner's fair share
        for running in snapshot.running:
            self._held[running.job.owner] += running.job.needs.count
            self._granted[running.job.owner] += 0 if running.is_leaving else running.job.needs.count
            for device_id in device_states.keys() & running.device_ids:
                device_states[device_id].tenants.append(running)
        self._at_limit: set[str] = set()
        # For each kind of job, the least memory that has had to wait. Later jobs that need as much
        # must wait too, and reserve nothing.
        self._too_large: dict[object, int] = {}

    def decide(self) -> Decision:
        for job in self._in_turn():
            reason = self._decision.reasons[job.job_id] = self._consider(job)
            if reason in ("starting", "making_room", "devices_busy"):
                self._held[job.owner] += job.needs.count
            if reason in ("starting", "making_room", "devices_busy", "behind_others"):
                self._granted[job.owner] += job.needs.count
        return self._decision

    def _standing(self, owner: str, without: int = 0) -> float:
        """Returns the owner's usage for fair share. The owner with less goes first.

        Each device granted to the owner, less `without` of them, counts as a whole time slice.
        """
        return self._snapshot.usage.get(owner, 0) + (self._granted[owner] - without) * self._slice

    def _in_turn(self) -> Iterator[Demand]:
        """Yields the waiting jobs by priority, then fair share, then age.

        An owner's usage rises with each job that is granted devices, so owners take turns.
        """
        own: dict[str, list[Demand]] = defaultdict(list)
        for job in self._snapshot.waiting:
            own[job.owner].append(job)
        for jobs in own.values():
            jobs.sort(key=lambda job: (job.priority, job.is_reserving, -job.number))

        def turn(owner: str) -> tuple[int, bool, float, int, str]:
            job = own[owner][-1]
            return -job.priority, not job.is_reserving, self._standing(owner), job.number, owner

        turns = sorted(map(turn, own))
        while turns:
            owner = heapq.heappop(turns)[-1]
            yield own[owner].pop()
            if own[owner]:
                heapq.heappush(turns, turn(owner))

    def _consider(self, job: Demand) -> WaitReason:
        if obstacle := self._obstacles.to(job):
            return obstacle
        limit = self._snapshot.device_limits.get(job.owner, math.inf)
        if job.needs.count > limit:
            return "device_limit"
        if job.owner in self._at_limit or self._held[job.owner] + job.needs.count > limit:
            self._at_limit.add(job.owner)  # or their smaller jobs would always overtake it
            return "device_limit"
        if job.needs.memory_bytes >= self._too_large.get(kind_of(job), math.inf):
            return "behind_others"
        if self._start(job):
            return "making_room" if job.job_id in self._decision.after_chat else "starting"
        reason = self._reserve(job) or "behind_others"
        if reason != "making_room":
            self._too_large[kind_of(job)] = job.needs.memory_bytes
        return reason

    def _start(self, job: Demand) -> bool:
        def cost(state: DeviceState) -> tuple[bool, int, bool, bool, int]:
            # Prefer an idle device for speed, and a small one to keep large ones for large jobs.
            is_elsewhere = state.offered.worker != self._asking
            is_promised, ousts_chat = state.is_promised_against(job), self._ousts_chat(job, state)
            return is_promised, len(state.tenants), ousts_chat, is_elsewhere, state.memory_bytes

        free = [
            state
            for state in self._states
            if state.is_free_for(job) and (state.can_lend or not state.is_promised_against(job))
        ]
        count = job.needs.count
        offers = [
            sorted(device_states, key=cost)
            for device_states in by_worker(free)
            if len(device_states) >= count
        ]
        if not offers:
            return False
        # Among equal workers take the fullest, to keep others free for multi-device jobs.
        chosen = min(
            offers, key=lambda device_states: (cost(device_states[count - 1]), len(device_states))
        )[:count]
        device_ids = self._decision.starts[job.job_id] = tuple(
            state.offered.device_id for state in chosen
        )
        if any(state.is_promised_against(job) for state in chosen):
            self._decision.borrowing.add(job.job_id)
        if any(self._ousts_chat(job, state) for state in chosen):
            self._decision.after_chat.add(job.job_id)
        for state in chosen:
            state.tenants.append(Running(job, device_ids, can_yield=False))
            if state.promised is not None:
                state.promised.append(job)
        return True

    def _ousts_chat(self, job: Demand, state: DeviceState) -> bool:
        reservation = self._snapshot.chat_reservations.get(state.offered.worker)
        if reservation is None or reservation.device not in (HOST, state.offered.device.id):
            return False
        return not has_memory_for(reservation, self.states_of[state.offered.worker], job)

    def _reserve(self, job: Demand) -> WaitReason | None:
        count = job.needs.count
        unpromised = [
            state for state in self._states if state.promised is None and state.suits(job)
        ]
        offers = [
            _soonest([self._vacancy(state, job) for state in device_states], count)
            for device_states in by_worker(unpromised)
            if len(device_states) >= count
        ]
        if not offers:
            return None
        chosen = min(offers, key=lambda vacancies: vacancies[-1].last)
        blockers = {t.job.job_id: (exit, t) for vacancy in chosen for exit, t in vacancy.blockers}
        last, last_tenant = blockers[chosen[-1].last.job_id]
        for _, state, _ in chosen:
            state.promised = [job, *(t.job for t in state.tenants if t.job.job_id not in blockers)]
            state.can_lend = count > 1 and last.seconds > self._brief and last_tenant.can_yield
        if count > 1 and not job.is_reserving and chosen[0].last is _NOBODY:
            self._decision.reserving.add(job.job_id)
        for job_id, (exit, _) in blockers.items():
            if exit.reason:
                self._decision.yields_in.setdefault(job_id, last.seconds)
        if last.seconds > 0:
            return "devices_busy"  # no job is asked to yield until all of them can be
        for job_id, (exit, tenant) in blockers.items():
            if exit.reason:
                self._decision.stops[job_id] = exit.reason
                self._granted[tenant.job.owner] -= tenant.job.needs.count
        return "making_room"

    def _vacancy(self, state: DeviceState, job: Demand) -> _Vacancy:
        exits = {tenant.job.job_id: self._exit(tenant, job) for tenant in state.tenants}
        first_to_go = sorted(state.tenants, key=lambda tenant: exits[tenant.job.job_id])
        blockers = [(exits[t.job.job_id], t) for t in state.in_the_way_of(job, first_to_go)]
        return _Vacancy(blockers[0][0] if blockers else _NOBODY, state, blockers)

    def _exit(self, tenant: Running, job: Demand) -> _Exit:
        other = tenant.job
        if tenant.is_leaving or other.job_id in self._decision.stops:
            return _Exit(0, job_id=other.job_id)
        standing = self._standing(other.owner, without=other.needs.count)
        seconds, reason = self._right_to_ask(tenant, job, standing)
        if reason is None:
            return _Exit(max(other.seconds, 1e-3), job_id=other.job_id)
        return _Exit(seconds, True, other.priority, -standing, other.job_id, reason)

    def _right_to_ask(
        self, tenant: Running, job: Demand, standing: float
    ) -> tuple[float, YieldReason | None]:
        """Returns in how many seconds `job` may ask the tenant to yield, and why (None: never)."""
        other, since = tenant.job, tenant.training_since
        if not tenant.can_yield or other.priority > job.priority:
            return 0, None
        if other.priority < job.priority:
            return 0, "priority"
        if job.is_reserving and tenant.is_borrowing:
            return 0, "reservation"
        # A job yields only to one that would go before it, or it would get the device straight
        # back.
        is_due = job.owner != other.owner and self._standing(job.owner) < standing
        left = self._slice if since is None else max(since + self._slice - self._snapshot.now, 0)
        if not (is_due or job.is_reserving) or other.seconds < left + self._brief:
            return 0, None
        return left, "time_slice" if is_due else "reservation"


def _soonest(vacancies: list[_Vacancy], count: int) -> list[_Vacancy]:
    """Returns `count` devices that are free at the earliest time when that many are.

    If more are free by then, it takes the last to become free and leaves the rest to other jobs.
    """
    vacancies.sort(key=lambda vacancy: vacancy.last)
    enough = vacancies[count - 1].last
    return [vacancy for vacancy in vacancies if vacancy.last <= enough][-count:]
