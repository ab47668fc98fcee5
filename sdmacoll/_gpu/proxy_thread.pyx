"""The proxy engine's C++ thread, which never takes the GIL."""

CONTROL_BYTES = sizeof(RingControl)


def control_words(u64 control):
    """The addresses of rptr, wptr, the doorbell and quiets_done in a control block."""
    cdef RingControl* words = <RingControl*>control
    return <u64>&words.rptr, <u64>&words.wptr, <u64>&words.doorbell, <u64>&words.quiets_done


cdef class ProxyThread:
    def __cinit__(self, Runtime runtime not None, int device, u64 stream):
        self.runtime = runtime
        self.native = new NativeProxy(&runtime.native, device, stream)

    def add_ring(self, u64 ring, u64 nbytes, u64 control):
        self.native.add_ring(<const u32*>ring, nbytes, <RingControl*>control)

    def create_host_queue(self, u64 nbytes):
        return <u64>self.native.create_host_queue(nbytes)

    def add_proxy_op(self, u64 proxy_op):
        self.native.add_proxy_op(<ProxyOp*>proxy_op)

    def register_signals(self, u64 owner, u64 device_address, u64 host_address, u64 nbytes,
                         u64 bell):
        self.native.register_signals(owner, device_address, host_address, nbytes, <Bell*>bell)

    def unregister(self, u64 owner):
        self.native.unregister(owner)

    def wake(self):
        self.native.wake()

    def progress_bell(self):
        return <u64>self.native.progress_bell()

    def fault(self):
        cdef const char* text = self.native.fault()
        return None if text == NULL else text.decode()

    def idle(self):
        return self.native.idle()

    def request_stop(self):
        self.native.request_stop()

    def stopped(self):
        return self.native.stopped()
