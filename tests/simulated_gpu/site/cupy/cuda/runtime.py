import ctypes
import weakref

is_hip = True
streamCaptureModeGlobal, streamCaptureModeThreadLocal, streamCaptureModeRelaxed = range(3)

_NOT_READY = 600
_hip = ctypes.CDLL("libamdhip64.so")
_hip.hipGetErrorName.restype = ctypes.c_char_p


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(_hip.hipGetErrorName(status).decode())
        self.status = status


def _status(name, *arguments):
    # Integers travel in whole registers, so this suits parameters of every width.
    wide = (ctypes.c_int64(each) if isinstance(each, int) else each for each in arguments)
    return getattr(_hip, name)(*wide)


def _call(name, *arguments):
    if status := _status(name, *arguments):
        raise CUDARuntimeError(status)


def _get(name, *arguments):
    result = ctypes.c_int64()
    _call(name, ctypes.byref(result), *arguments)
    return result.value


def _is_done(name, handle):
    status = _status(name, handle)
    if status not in (0, _NOT_READY):
        raise CUDARuntimeError(status)
    return status == 0


def _release_with(owner, name, handle):
    weakref.finalize(owner, _status, name, handle).atexit = False


def getDeviceCount():
    return _get("hipGetDeviceCount")


def getDevice():
    return _get("hipGetDevice")


def setDevice(device):
    _call("hipSetDevice", device)


def deviceSynchronize():
    _call("hipDeviceSynchronize")


def runtimeGetVersion():
    return _get("hipRuntimeGetVersion")
