from dlcore.errors import DeviceError


def open_cpu():
    raise DeviceError("the cpu backend is not written yet")
