from gpualloc.devices.base cimport BaseDevice


cpdef BaseDevice resolve_device(device)
