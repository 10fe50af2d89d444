"""A stand-in for nvidia-ml-py and the driver behind it, which refuses what they refuse.

Like NVML, it ignores CUDA_VISIBLE_DEVICES. Card N is GPU-Nabc, and the slice in its place M is MIG-NMdef.
"""

import json
import os
import re
from pathlib import Path
from types import SimpleNamespace

NVML_DEVICE_MIG_DISABLE, NVML_DEVICE_MIG_ENABLE = 0, 1
_users = 0


class NVMLError(Exception):
    pass


def _error(name):
    return type(f"NVMLError_{name}", (NVMLError,), {"__str__": lambda _: re.sub(r"(?<=.)(?=[A-Z])", " ", name)})


NVMLError_DriverNotLoaded = _error("DriverNotLoaded")
NVMLError_GpuIsLost = _error("GpuIsLost")
NVMLError_InvalidArgument = _error("InvalidArgument")
NVMLError_NoPermission = _error("NoPermission")
NVMLError_NotFound = _error("NotFound")
NVMLError_NotSupported = _error("NotSupported")
NVMLError_Uninitialized = _error("Uninitialized")


def _described():
    return json.loads(Path(os.environ["STANDIN_CONTROL"], "nvml.json").read_text())


def _machine():
    if not _users:
        raise NVMLError_Uninitialized
    return _described()


def nvmlInit():
    global _users
    if not _described()["gpus"]:
        raise NVMLError_DriverNotLoaded
    _users += 1


def nvmlShutdown():
    global _users
    _machine()
    _users -= 1


def nvmlSystemGetDriverVersion():
    return _machine()["driver"]


def nvmlDeviceGetCount():
    return len(_machine()["gpus"])


def nvmlDeviceGetHandleByIndex(index):
    gpu = _machine()["gpus"][index]
    if gpu is None:
        raise NVMLError_GpuIsLost
    card, profiles = (gpu, None) if isinstance(gpu, str) else (gpu["card"], gpu["profiles"])
    name, mib, capability = card.split(", ")
    return SimpleNamespace(
        index=index, name=name, uuid=f"GPU-{index}abc", mib=mib, capability=capability, profiles=profiles, ids=None
    )


def nvmlDeviceGetName(handle):
    _machine()
    return handle.name


def nvmlDeviceGetUUID(handle):
    _machine()
    return handle.uuid


def nvmlDeviceGetMemoryInfo(handle, version=None):
    if handle.profiles is not None:  # as in a container that was given a slice
        raise NVMLError_NoPermission
    if handle.mib == "[N/A]":
        raise NVMLError_NotSupported
    return SimpleNamespace(total=int(handle.mib) * 2**20)


def nvmlDeviceGetCudaComputeCapability(handle):
    if handle.ids:
        raise NVMLError_InvalidArgument
    return tuple(map(int, handle.capability.split(".")))


def nvmlDeviceGetMigMode(device):
    if device.profiles is not None:
        return [NVML_DEVICE_MIG_ENABLE, NVML_DEVICE_MIG_ENABLE]
    if device.capability not in ("8.0", "9.0", "10.0"):
        raise NVMLError_NotSupported
    return [NVML_DEVICE_MIG_DISABLE, NVML_DEVICE_MIG_DISABLE]


def nvmlDeviceGetMaxMigDeviceCount(device):
    return 0 if device.profiles is None else 7


def nvmlDeviceGetMigDeviceHandleByIndex(device, index):
    profile = dict(enumerate(device.profiles)).get(index)
    if profile is None:
        raise NVMLError_NotFound
    # Profiles such as 1c.3g.40gb are compute instances, and those that are alike share one GPU instance.
    first = device.profiles.index(profile) if "c." in profile else index
    return SimpleNamespace(
        name=f"{device.name} MIG {profile}",
        uuid=f"MIG-{device.index}{index}def",
        mib=int(re.search(r"(\d+)gb", profile)[1]) * 1024 - 256,
        profiles=None,
        ids=(first + 1, index - first),
    )


def nvmlDeviceGetGpuInstanceId(device):
    if not device.ids:
        raise NVMLError_NotSupported
    return device.ids[0]


def nvmlDeviceGetComputeInstanceId(device):
    if not device.ids:
        raise NVMLError_NotSupported
    return device.ids[1]
