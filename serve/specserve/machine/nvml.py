"""The devices that CUDA will see, worked out from NVML, which starts no CUDA context."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from .gpu_catalog import Gpu

_GIB = 2**30
_SEVERAL_SLICES_DRIVER = 570  # before it, a process that sees a MIG slice sees no other device


@dataclass(frozen=True)
class _Device:
    gpu: Gpu
    selector: str  # what selects it in CUDA_VISIBLE_DEVICES
    uuid: str
    card_uuid: str
    # A slice is one compute instance within one GPU instance of its card.
    gpu_instance: int | None = None
    compute_instance: int | None = None


def visible_gpus() -> list[Gpu]:
    """The GPUs, in the order of CUDA_DEVICE_ORDER=PCI_BUS_ID. A MIG slice counts as a GPU."""
    return [device.gpu for device in _visible_devices()]


def device_names(numbers: Sequence[int]) -> str:
    """The CUDA_VISIBLE_DEVICES under which a child sees only these of our GPUs."""
    names = [device.selector for device in _visible_devices()] or [entry for entry in _entries() or [] if entry]
    return ",".join(names[number] if number < len(names) else str(number) for number in numbers)


def driver_version() -> str | None:
    with _nvml() as nvml:
        return str(nvml.nvmlSystemGetDriverVersion()) if nvml else None


def nvml_failure() -> str | None:
    """Why the driver cannot be asked, in NVML's own words."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        return str(error)
    pynvml.nvmlShutdown()
    return None


@contextmanager
def _nvml() -> Iterator[Any]:
    """The library, or None on a machine without a working driver."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        yield None
        return
    try:
        yield pynvml
    finally:
        pynvml.nvmlShutdown()


def _entries() -> list[str] | None:
    value = os.environ.get("CUDA_VISIBLE_DEVICES")
    return None if value is None else [entry.strip() for entry in value.split(",")]


def _visible_devices() -> list[_Device]:
    with _nvml() as nvml:
        if nvml is None:
            return []
        several_slices = int(nvml.nvmlSystemGetDriverVersion().split(".")[0]) >= _SEVERAL_SLICES_DRIVER
        devices = _all_devices(nvml)
    if any(device.gpu.is_slice for device in devices):  # NVIDIA does not document how slices are numbered.
        devices = [replace(device, selector=device.uuid) for device in devices]
    numbered = _first_of_each(devices, by_instance=several_slices)
    entries = _entries()
    chosen = numbered if entries is None else _first_of_each(_selected(entries, numbered, devices), by_instance=True)
    slices = [device for device in chosen if device.gpu.is_slice]
    return slices[:1] if slices and not several_slices else chosen


def _first_of_each(devices: list[_Device], by_instance: bool) -> list[_Device]:
    """CUDA takes one compute instance from each GPU instance, or with an older driver from each card."""
    first: dict[tuple[str, int | None], _Device] = {}
    for device in devices:
        first.setdefault((device.card_uuid, device.gpu_instance if by_instance else None), device)
    return list(first.values())


def _selected(entries: list[str], numbered: list[_Device], devices: list[_Device]) -> list[_Device]:
    chosen: list[_Device] = []
    for entry in entries:
        found = numbered[int(entry) :][:1] if entry.isdecimal() else _with_uuid(entry, devices)
        if len(found) != 1:  # CUDA stops reading at an entry that is unknown or ambiguous.
            break
        if found[0] in chosen:  # CUDA shows no device at all if one is listed twice.
            return []
        chosen += found
    return chosen


def _with_uuid(entry: str, devices: list[_Device]) -> list[_Device]:
    if entry.startswith("GPU-"):
        return _first_of_each([device for device in devices if device.card_uuid.startswith(entry)], by_instance=False)
    if entry.startswith("MIG-GPU-"):  # the older spelling
        return [d for d in devices if entry == f"MIG-{d.card_uuid}/{d.gpu_instance}/{d.compute_instance}"]
    return [device for device in devices if entry.startswith("MIG-") and device.uuid.startswith(entry)]


def _all_devices(nvml: Any) -> list[_Device]:
    devices: list[_Device] = []
    for index in range(nvml.nvmlDeviceGetCount()):
        with suppress(nvml.NVMLError):  # CUDA does not number a card that is lost or forbidden
            card = nvml.nvmlDeviceGetHandleByIndex(index)
            major, minor = nvml.nvmlDeviceGetCudaComputeCapability(card)  # NVML answers this only for a whole card.
            uuid, sm = nvml.nvmlDeviceGetUUID(card), 10 * major + minor
            if _is_sliced(nvml, card):
                devices += _slices(nvml, card, uuid, sm)
            else:
                devices.append(_Device(_gpu(nvml, card, sm), str(len(devices)), uuid, uuid))
    return devices


def _is_sliced(nvml: Any, card: Any) -> bool:
    try:
        current, _pending = nvml.nvmlDeviceGetMigMode(card)
    except nvml.NVMLError:  # most cards have no such mode
        return False
    return bool(current == nvml.NVML_DEVICE_MIG_ENABLE)


def _slices(nvml: Any, card: Any, card_uuid: str, sm: int) -> Iterator[_Device]:
    for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(card)):
        with suppress(nvml.NVMLError):  # This index has no slice, or its slice belongs to another container.
            handle = nvml.nvmlDeviceGetMigDeviceHandleByIndex(card, index)
            uuid = nvml.nvmlDeviceGetUUID(handle)
            instances = nvml.nvmlDeviceGetGpuInstanceId(handle), nvml.nvmlDeviceGetComputeInstanceId(handle)
            yield _Device(_gpu(nvml, handle, sm), uuid, uuid, card_uuid, *instances)


def _gpu(nvml: Any, handle: Any, sm: int) -> Gpu:
    try:
        memory = nvml.nvmlDeviceGetMemoryInfo(handle).total
    except nvml.NVMLError_NotSupported:  # unified memory, as on a GB10
        import psutil

        memory = psutil.virtual_memory().total
    return Gpu(nvml.nvmlDeviceGetName(handle), memory / _GIB, sm)
