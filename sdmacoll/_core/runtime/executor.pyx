"""Runs a plan to its end on a team's transport, waiting wherever that is blocked."""

from ..._base.native cimport Link, kWait, load_system, runs_in, u64
from ..._transport.contract cimport FINISHED
from .timer cimport restart
from .wait cimport wait

from ..._base.errors import Error

NO_ANSWER = ", which does not answer"


cdef class TeamStall(Stall):
    """A wait for members of a team."""

    cdef bint help_out(self, bint stays_awake) noexcept nogil:
        return self.team.help_out(stays_awake)

    cdef str doing(self):
        raise NotImplementedError

    cdef list lacking(self):
        """The ranks whose part is still to come."""
        raise NotImplementedError

    cdef str whereabouts(self, int peer):
        return ""

    cdef object trouble(self):
        """The exception to raise if the wait can never end, or else None."""
        if self.team.refusal is not None:
            return self.team.refusal[0](self.team.refusal[1])
        if (fault := self.team.transport.fault()) is not None:
            return Error(f"{self.doing()} failed: {fault}")
        for peer in self.lacking():
            if self.team.is_gone(peer) and peer in self.lacking():  # or it did its part, then left
                return self.team.loss_of(peer, self.doing())
        return None

    cdef int check(self) except -1:
        if (error := self.trouble()) is not None:
            raise error
        return 0

    cdef str explain(self):
        return self.waiting_for(self.lacking())

    cdef str waiting_for(self, list peers):
        missing = [
            self.team.name(peer)
            + (latest_of(self, peer) if self.team.has_answered(peer) else NO_ANSWER)
            for peer in peers]
        return f"{self.doing()} is waiting for {'; '.join(missing) or 'its own copy engine'}"


cdef str latest_of(TeamStall stall, int peer):
    """A remark begins with where its rank was, so an old one does not fit."""
    where, remark = stall.whereabouts(peer), stall.team.remark_of(peer)
    return remark if remark.startswith(where) and remark else where


cdef class Executor(TeamStall):
    cdef int reserve(self, size_t steps) except -1:
        self.steps.resize(steps)
        self.plan.steps = self.steps.data()
        return 0

    cdef int execute(self) except -1:
        cdef Progress progress
        rewind(self)
        while True:
            if self.plan.footprint < GIL_FREE_BYTES:
                progress = advance_plan(self)
            else:
                with nogil:
                    progress = advance_plan(self)
            if progress == FINISHED:
                return 0
            if progress != BLOCKED:
                raise self.fault_error()
            restart(&self.timer)
            wait(self, self.team.timeout, self.team.spins)

    cdef object fault_error(self):
        """A copy usually fails because the peer has died, which is then the better explanation."""
        loss = self.team.loss_of(
            self.steps[self.cursor.index].peer, self.doing(), self.team.transport.peer_is_gone)
        return loss or Error(f"{self.doing()} failed: {self.team.transport.fault()}")

    cdef void find_lacking(self, vector[int]& ranks) noexcept nogil:
        cdef const Step* step
        cdef const Link* link
        cdef u64 index
        for index in range(self.cursor.index, self.plan.count):
            step = &self.steps[index]
            link = &self.team.links[step.peer]
            if (step.kind == kWait and runs_in(step[0], self.cursor.round)
                    and load_system(link.inbox + step.signal) <= link.awaited[step.signal]):
                ranks.push_back(step.peer)

    cdef list lacking(self):
        cdef vector[int] ranks
        self.find_lacking(ranks)
        return sorted(set(<list>ranks))
