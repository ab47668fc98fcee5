import ctypes

from . import runtime


class Device:
    def __init__(self, device=None):
        self.id = runtime.getDevice() if device is None else int(device)
        self._outer = []

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and self.id == other.id

    def __enter__(self):
        self._outer.append(runtime.getDevice())
        return self.use()

    def __exit__(self, *exception):
        runtime.setDevice(self._outer.pop())

    def use(self):
        runtime.setDevice(self.id)
        return self

    def synchronize(self):
        with self:
            runtime.deviceSynchronize()

    @property
    def pci_bus_id(self):
        text = ctypes.create_string_buffer(32)
        runtime._call("hipDeviceGetPCIBusId", text, len(text), self.id)
        return text.value.decode()
