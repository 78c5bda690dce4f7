"""The shedder in front of a modelled service, event by event: minutes of traffic in a fraction of a second."""

import heapq
import itertools
import math
import random
from collections import deque
from dataclasses import dataclass

from seawall._policies.shedding.shedder import RequestTicket, Shed, Shedder


@dataclass(eq=False)
class Job:
    arrived: float
    work: float
    ticket: RequestTicket
    ended: float | None = None
    outcome: str | None = None  # "ok", "late" or "refused"
    at_work: bool = False


def constant(seconds):
    return lambda chance, now: seconds


def exponential(mean):
    return lambda chance, now: chance.expovariate(1 / mean)


def mixed(chance, now):
    return 0.8 if chance.random() < 0.1 else 0.005


def poisson(chance, *phases):
    """Arrival times for phases of (seconds, requests a second). A phase of no seconds is a burst of that many."""
    start = 0.0
    for seconds, rate in phases:
        if not seconds:
            yield from [start] * rate
        now = start
        while rate and (now := now + chance.expovariate(rate)) < start + seconds:
            yield now
        start += seconds


class Simulation:
    """`workers` serve a plain queue. With `cancel`, work is dropped at its deadline, as a safe method's is."""

    def __init__(self, *phases, work, workers=math.inf, timeout=1.0, cancel=True, seed=0, priorities=("normal",)):
        self.shedder, self.timeout, self.cancel = Shedder(Shed()), timeout, cancel
        self.idle, self.backlog = workers, deque()
        self.now, self.agenda, self.order = 0.0, [], itertools.count()
        self.jobs, self.limits = {}, []
        chance = random.Random(seed)
        for at in poisson(chance, *phases):
            job = Job(at, work(chance, at), RequestTicket(at, timeout, chance.choice(priorities)))
            self.jobs[job.ticket] = job
            self.later(at, self.arrive, job)
        while self.agenda:
            self.now, _, action, job = heapq.heappop(self.agenda)
            if job.outcome is None:
                action(job)

    def later(self, at, action, job):
        heapq.heappush(self.agenda, (at, next(self.order), action, job))

    def arrive(self, job):
        if self.shedder.start(job.ticket, self.now):
            return self.admitted(job)
        if loser := self.shedder.join(job.ticket, self.now):
            self.jobs[loser].outcome, self.jobs[loser].ended = "refused", self.now
        for ticket in self.shedder.serve(self.now):
            self.admitted(self.jobs[ticket])
        wait = self.shedder.longest_wait(job.ticket, self.now)
        self.later(self.now + wait, self.give_up, job)

    def give_up(self, job):
        if self.shedder.withdraw(job.ticket):
            self.shedder.refused(job.ticket, self.now)
            job.outcome, job.ended = "refused", self.now

    def admitted(self, job):
        if self.cancel:
            self.later(job.arrived + self.timeout, self.end, job)
        self.backlog.append(job)
        self.employ()

    def employ(self):
        while self.idle and self.backlog:
            if (job := self.backlog.popleft()).outcome is None:
                self.idle, job.at_work = self.idle - 1, True
                self.later(self.now + job.work, self.end, job)

    def end(self, job):
        job.ended, job.outcome = self.now, "ok" if self.now < job.arrived + self.timeout else "late"
        self.idle += job.at_work
        self.employ()
        for ticket in self.shedder.finish(job.ticket, self.now) or ():
            self.admitted(self.jobs[ticket])
        state = self.shedder.limit, round(self.shedder.adaptive.base, 2)
        if not self.limits or self.limits[-1][1] != state[0]:
            self.limits.append((round(self.now, 2), *state))

    def goodput(self, start, end):
        """Timely answers a second."""
        return sum(job.outcome == "ok" and start <= job.ended < end for job in self.jobs.values()) / (end - start)

    def share(self, outcome, start=0.0, end=math.inf, priority=None):
        jobs = [
            job for job in self.jobs.values() if start <= job.arrived <= end and priority in (None, job.ticket.priority)
        ]
        return sum(job.outcome == outcome for job in jobs) / len(jobs)
