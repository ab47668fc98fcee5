"""A send, receive or probe as its caller sees it: its status, and why it stalls or fails."""

cimport cython
from libc.stdlib cimport free
from libcpp.pair cimport pair
from libcpp.vector cimport vector

from ..._base.native cimport load_system, lock_briefly, unlock
from ..call.buffers cimport drop
from ..call.layouts cimport turn_back
from ..call.signatures cimport TRANSPOSED, fit_of
from ..runtime cimport progress_queue as queues
from ..runtime.progress_queue cimport hold, release
from ..runtime.team cimport Team
from .channels cimport Channels, next_arrival
from .message cimport ANY, NOBODY, PIECE, PROBING, RECEIVING, SENDING
from .messenger cimport Arrival, Messenger
from .rendezvous cimport is_arriving

from mpi4py import MPI

from ..._base import lifecycle, log
from ..._base.errors import MismatchError, PeerLostError, TruncationError
from ..._gpu.context import this_gpu
from ..call import explain as words
from ..call.gpu_order import gpu_requests
from ..call.operation import Route
from ..runtime.executor import NO_ANSWER
from ..runtime.losses import among_collectives


cdef enum:
    MOST_LISTED = 4
    STAGING_BYTES = 16 << 20


cdef class Counts:
    """Messages sent and received."""

    def routes(self):
        return {route.name.lower(): self.by_route[<int>route] for route in Route}


cdef int write_log(MessageTask task) except -1:
    cdef Message* message = &task.message
    what = (f"sent {message.nbytes} bytes to" if message.role == SENDING
            else f"received {message.length} bytes from")
    log.write(task.queue.team.rank, f"{what} rank {message.peer} with tag {message.tag}: "
              f"route {Route(message.route).name.lower()}{' on the GPU' * task.buffer.on_gpu}")
    return 0


cdef Message snapshot_of(MessageTask task) noexcept:
    """For a thread that does not hold the queue, in which the progress thread may be at work."""
    cdef Message message
    hold(task.queue)
    lock_briefly(&queues.finished_lock)  # which guards its job's node once it is done
    message = task.message
    unlock(&queues.finished_lock)
    release(task.queue)
    return message


@cython.final
cdef class MessageTask(Task):
    cdef int use_gpu(self) except -1:
        """The buffer is in GPU memory, and its order's stream has the work that comes first."""
        cdef Message* message = &self.message
        cdef Channels channels = (<Messenger>self.queue).channels
        gpu = this_gpu()
        channels.device, self.event = gpu.device, gpu.take_event()
        with gpu.current():
            gpu.runtime.event_record(self.event, self.buffer.order.stream)
        message.gpu_address, message.address, message.ready = message.address, 0, self.event
        message.owes_unload = message.role == RECEIVING  # even an empty one must wait for the event
        if (message.role == RECEIVING and message.nbytes > channels.largest_payload
                and not channels.device.place_of(message.gpu_address, message.nbytes)):
            self.staging = gpu.allocate(min(message.nbytes, <u64>STAGING_BYTES))
            message.staging, message.staging_bytes = self.staging.address, self.staging.nbytes
        return 0

    cdef void let_go(self) noexcept:
        drop(self.buffer)
        if self.event:
            this_gpu().spare_events.append(self.event)
            free(self.message.temporary)
            self.event, self.staging, self.message.temporary = 0, None, NULL

    cdef void quarantine(self) noexcept:
        lifecycle.keep(self.buffer.owner, self.staging)
        self.message.temporary = NULL

    cdef u64 progress(self) noexcept:
        cdef Message message = snapshot_of(self)
        return message.committed + message.next + message.delivered

    cdef bint is_writing(self) noexcept:
        cdef Message message = snapshot_of(self if self.beside is None else self.beside)
        return message.role == RECEIVING and message.committed and not message.job.done

    cdef bint can_take_back(self) noexcept:
        """Nothing has been promised, or only to a rank that is gone."""
        if load_system(&self.queue.halted):
            return False
        if self.message.committed:
            if not self.queue.team.is_gone(self.message.peer):
                return False
            self.quarantine()  # an exiting process may still be writing
        return True

    cdef int fail_queue(self, error) except -1:
        if self.message.committed:
            self.quarantine()
        return self.queue.team.fail(error)

    cdef void unlink(self) noexcept:
        (<Messenger>self.queue).end(&self.message)

    cdef int cancel(self) except -1:
        hold(self.queue)
        if not self.job.done and not self.message.committed:
            self.cancelled = True
            self.unlink()
        elif not self.message.committed and isinstance(self.error, PeerLostError):
            self.cancelled, self.error = True, None  # the program knew that nothing would come
        release(self.queue)
        return 0

    cdef int deliver(self) except -1:
        cdef Message* message = &self.message
        if (message.role == RECEIVING and message.sent_signature != message.signature
                and message.length == message.nbytes and self.error is None
                and fit_of(message.sent_signature, message.signature) == TRANSPOSED):
            turn_back(self.buffer, 0, message.nbytes, message.sent_signature, message.signature)
            message.sent_signature = message.signature
        if self.buffer.copies is not None and self.error is None and not self.cancelled:
            self.buffer.deliver()
        return 0

    cdef int conclude(self) except -1:
        cdef Message* message = &self.message
        try:
            if self.error is not None or self.cancelled or message.peer == NOBODY:
                return 0
            if message.is_refused:
                self.error = MismatchError(words.message_mismatch(
                    message.tag, message.peer, message.sent_signature, self.queue.team.rank,
                    message.signature))
            elif message.role == RECEIVING and message.length > message.nbytes:
                self.error = TruncationError(
                    f"rank {self.queue.team.rank} got a message of {message.length} bytes from "
                    f"rank {message.peer} with tag {message.tag}, but its buffer holds "
                    f"{message.nbytes}, so it was truncated. Pass a larger buffer; Probe tells a "
                    "message's size.")
            elif message.role != PROBING and message.tag != PIECE:
                self.counts.by_route[<int>message.route] += 1
                self.counts.by_gpu += self.buffer.on_gpu
                if self.counts.is_logged:
                    write_log(self)
        finally:
            if self.buffer.on_gpu:
                gpu_requests.discard(self)
            self.let_go()
        return 0

    cdef int describe(self, status) except -1:
        cdef Message* message = &self.message
        if self.cancelled:
            status.Set_cancelled(True)
        elif message.role == SENDING:
            pass
        elif message.peer == NOBODY:
            status.Set_source(MPI.PROC_NULL)
        elif message.committed:
            status.Set_source(message.peer)
            status.Set_tag(message.tag)
            status.Set_elements(
                MPI.BYTE,
                message.length if message.role == PROBING else min(message.length, message.nbytes))
        return 0

    cdef object trouble(self):
        cdef Messenger messenger = <Messenger>self.queue
        cdef Team team = messenger.team
        if team.refusal is not None:
            return team.refusal[0](team.refusal[1])
        if load_system(&messenger.halted):
            return messenger.halt_error(self.doing())
        cdef Message message = snapshot_of(self)
        cdef int peer, wanted = message.peer
        if self.collectives is not None and (
                error := self.collectives.trouble_with(wanted)) is not None:
            return error
        if message.role == RECEIVING and message.committed and not (
                message.awaits_peer or message.owes_word or message.next < message.end):
            return None  # it has all its bytes, and waits only for its own GPU
        # Any source will do, so a rank that left in good order matters only if it was the last.
        lacking = self.lacking()
        gone = [peer for peer in lacking if self.is_lost(peer)]
        if len(gone) < len(lacking) or self.only_asks:
            gone = [peer for peer in gone if not load_system(&team.presences[peer].orderly)]
        if not gone:
            return None
        hold(messenger)
        cdef bint is_hopeless = wanted == self.message.peer and not is_arriving(
            messenger.channels, &self.message)
        for peer in range(team.size):  # what they sent before they went may not have been read
            if wanted == ANY or wanted == peer:
                is_hopeless &= next_arrival(&messenger.channels.ends[peer]) == NULL
        release(messenger)
        return team.loss_of(gone[0], self.doing(), True) if is_hopeless else None

    cdef bint is_lost(self, int peer) noexcept:
        return self.queue.team.is_gone(peer) or (
            self.message.role != SENDING and not snapshot_of(self).committed
            and load_system(&self.queue.team.presences[peer].has_sent_all))

    cdef list lacking(self):
        cdef Team team = self.queue.team
        cdef int wanted = snapshot_of(self).peer
        if wanted == ANY:
            return [peer for peer in range(team.size) if peer != team.rank]
        return [wanted]

    cdef str doing(self):
        cdef Message message = snapshot_of(self)
        if self.collectives is not None:
            return self.collectives.doing()
        tag = "any tag" if message.tag == ANY else f"tag {message.tag}"
        if message.role == SENDING:
            what = f"send of {message.nbytes} bytes"
        else:
            what = "probe" if message.role == PROBING else "receive"
        return f"a {what} with {tag} on rank {self.queue.team.rank}"

    cdef str explain(self):
        cdef Message message = snapshot_of(self)
        if self.collectives is not None:
            return self.collectives.waiting_for([message.peer])
        who = "any rank" if message.peer == ANY else self.queue.team.name(message.peer)
        if message.peer != ANY and not self.queue.team.has_answered(message.peer):
            return f"{self.doing()} is waiting for {who}{NO_ANSWER}"
        if message.role != SENDING:
            need = "deliver it" if message.committed else "send one"
        else:
            need = "receive it" if message.committed else "receive the messages before it"
        text = f"{self.doing()} is waiting for {who} to {need}{self.near_misses()}"
        gone = [peer for peer in self.lacking() if self.is_lost(peer)]
        if gone:
            return f"{text}; ranks {gone} have left"
        if message.peer == ANY:
            return text
        return text + among_collectives(self.queue.team, message.peer)

    cdef str near_misses(self):
        """A wrong tag or source is the usual reason that a receive waits."""
        cdef Messenger messenger = <Messenger>self.queue
        cdef Arrival* arrival
        if self.message.role == SENDING or snapshot_of(self).committed:
            return ""
        cdef vector[pair[int, int]] waiting
        hold(messenger)
        arrival = <Arrival*>messenger.arrivals.after
        while arrival != <Arrival*>&messenger.arrivals and waiting.size() < MOST_LISTED:
            if arrival.envelope.tag != PIECE:
                waiting.push_back(pair[int, int](arrival.source, arrival.envelope.tag))
            arrival = <Arrival*>arrival.node.after
        release(messenger)
        listed = ", ".join([f"tag {tag} from rank {source}" for source, tag in <list>waiting])
        return listed and f" (the first messages that nothing has received: {listed})"
