"""A stand-in for TensorRT-LLM's orchestrator: on the real Open MPI, it spawns two workers and hears from one."""

import ctypes
import os
import signal
import sys

mpi = ctypes.CDLL("libmpi.so.40", ctypes.RTLD_GLOBAL)


def handle(name):
    return ctypes.c_void_p(ctypes.addressof(ctypes.c_char.in_dll(mpi, f"ompi_mpi_{name}")))


others, number = ctypes.c_void_p(), ctypes.c_int()
mpi.MPI_Init(None, None)
mpi.MPI_Comm_get_parent(ctypes.byref(others))
if others.value == handle("comm_null").value:
    program, arguments = sys.executable.encode(), (ctypes.c_char_p * 2)(__file__.encode(), None)
    mpi.MPI_Comm_spawn(program, arguments, 2, handle("info_null"), 0, handle("comm_self"), ctypes.byref(others), None)
    mpi.MPI_Recv(ctypes.byref(number), 1, handle("int"), 1, 0, others, None)
    print(f"A worker sent {number.value}", flush=True)
else:
    mpi.MPI_Comm_rank(handle("comm_world"), ctypes.byref(number))
    if number.value == 1:
        print(f"A worker's transfer buffers are {os.environ.get('TRTLLM_KVCACHE_TRANSFER_BUFFER_SIZE')}", flush=True)
        mpi.MPI_Send(ctypes.byref(ctypes.c_int(42)), 1, handle("int"), 0, 0, others)
signal.pause()
