"""Runs a plan to its end on a team's transport, waiting wherever that is blocked."""

from .._base.native cimport Bell, Link, kOwnEngine, kWait, load_system, runs_in, u64
from .._transport.contract cimport BLOCKED, FINISHED, Progress, Transport
from .wait cimport wait

from .._base.errors import Error


cdef enum:
    GIL_FREE_BYTES = 64 << 10  # smaller copies end sooner than another thread could use the GIL


cdef class TeamStall(Stall):
    """A wait for members of a team."""

    cdef str doing(self):
        raise NotImplementedError

    cdef list lacking(self):
        """The ranks whose part is still to come."""
        raise NotImplementedError

    cdef str whereabouts(self, int peer):
        return ""

    cdef int check(self) except -1:
        if self.team.refusal is not None:
            self.team.refuse()
        if (fault := self.team.transport.fault()) is not None:
            raise Error(f"{self.doing()} failed: {fault}")
        doing = self.doing()
        for peer in self.lacking():
            loss = self.team.loss_of(peer, doing)
            if loss is not None and peer in self.lacking():  # it may have done its part, then left
                raise loss
        return 0

    cdef str explain(self):
        missing = [self.team.name(peer) + self.whereabouts(peer) for peer in self.lacking()]
        return f"{self.doing()} is waiting for {'; '.join(missing) or 'its own copy engine'}"


cdef class Executor(TeamStall):
    cdef int reserve(self, size_t steps) except -1:
        self.steps.resize(steps)
        self.plan.steps = self.steps.data()
        return 0

    cdef int execute(self) except -1:
        cdef Transport transport = self.team.transport
        cdef Progress progress
        cdef Bell* bell
        self.cursor.round = self.cursor.index = self.cursor.partial = 0
        while True:
            if self.plan.footprint < GIL_FREE_BYTES:
                progress = transport.advance(&self.plan, &self.cursor)
            else:
                with nogil:
                    progress = transport.advance(&self.plan, &self.cursor)
            if progress == FINISHED:
                return 0
            if progress != BLOCKED:
                raise self.fault_error()
            if self.cursor.needed_from == kOwnEngine:
                bell = transport.engine_bell
            else:
                bell = &self.team.presences[self.cursor.needed_from].bell
            self.began = 0
            wait(self.cursor.need, bell, self, self.team.timeout, self.team.spins)

    def fault_error(self):
        """A copy usually fails because the peer has died, which is then the better explanation."""
        loss = self.team.loss_of(
            self.steps[self.cursor.index].peer, self.doing(), self.team.transport.peer_is_gone)
        return loss or Error(f"{self.doing()} failed: {self.team.transport.fault()}")

    cdef list lacking(self):
        cdef const Step* step
        cdef const Link* link
        cdef u64 index
        ranks = set()
        for index in range(self.cursor.index, self.plan.count):
            step = &self.steps[index]
            link = &self.team.links[step.peer]
            if (step.kind == kWait and runs_in(step[0], self.cursor.round)
                    and load_system(link.inbox + step.signal) <= link.awaited[step.signal]):
                ranks.add(step.peer)
        return sorted(ranks)
