#!/bin/bash
# A stand-in for the entrypoint of NVIDIA's Triton image, on a machine whose driver needs forward compatibility.
# The real one leaves the library path to a start-up file of bash's, which has run by this point too.
printf '== A banner, on standard output ==\n\n'
ln -sfn "$_CUDA_COMPAT_PATH/lib.real" "$_CUDA_COMPAT_PATH/lib"
export _CUDA_COMPAT_STATUS="CUDA Driver OK" LD_LIBRARY_PATH="$_CUDA_COMPAT_PATH/lib.real:$LD_LIBRARY_PATH"
if [ -n "$AIP_MODE" ]; then exec /opt/tritonserver/bin/tritonserver "$@"; fi
exec "${@:-bash}"
