# The driver table on CUDA.

cdef enum:
    LOWEST_ADDRESS = 65536          # Linux maps nothing below

cdef enum:
    DIRECT_ABI = 12000              # the CUDA version whose signatures `DirectCalls` spells out

# The driver's own entry points, which cydriver's cuGetProcAddress hands out.
cdef struct DirectCalls:
    # A hit makes these, and cydriver would reach each through two more functions.
    int (*context_id)(cu.CUcontext, unsigned long long*) noexcept nogil
    int (*current_context)(cu.CUcontext*) noexcept nogil
    int (*exchange_capture_mode)(cu.CUstreamCaptureMode*) noexcept nogil
    int (*is_capturing)(cu.CUstream, CaptureStatus*) noexcept nogil     # CUstreamCaptureStatus has the same values
    int (*stream_id)(cu.CUstream, unsigned long long*) noexcept nogil
    int (*stream_query)(cu.CUstream) noexcept nogil
    int (*event_record)(cu.CUevent, cu.CUstream) noexcept nogil
    int (*event_query)(cu.CUevent) noexcept nogil
    # These have other signatures in cuda-bindings 12.9 than in 13, so a module that cimports them loads with only one.
    int (*capture_info)(cu.CUstream, CaptureStatus*, uint64_t* id, cu.CUgraph*, void* nodes, size_t*) noexcept nogil
    int (*prefetch)(uintptr_t, size_t, int location, cu.CUstream) noexcept nogil
    int (*advise)(uintptr_t, size_t, int advice, int location) noexcept nogil
    # The interposer's versions of these are for other libraries.
    int (*allocate)(cu.CUdeviceptr*, size_t) noexcept nogil
    int (*page_create)(uint64_t*, size_t, cu.CUmemAllocationProp*, uint64_t) noexcept nogil
    int (*page_map)(uintptr_t, size_t, size_t offset, uint64_t page, uint64_t flags) noexcept nogil
    int (*set_access)(uintptr_t, size_t, cu.CUmemAccessDesc*, size_t count) noexcept nogil
    int (*stream_create)(void** stream, unsigned flags) noexcept nogil
    int (*memory_info)(size_t* free, size_t* total) noexcept nogil
    int (*enable_peer)(cu.CUcontext, unsigned) noexcept nogil
    # NULL before CUDA 12.5, where cydriver would raise.
    int (*event_record_context)(cu.CUcontext, cu.CUevent) noexcept nogil
    int (*stream_contexts)(cu.CUstream, cu.CUcontext* primary, cu.CUgreenCtx*) noexcept nogil

cdef DirectCalls direct
cdef Driver table
cdef bint forked = False            # checked by `enter`, and by each call that may be made without it


cdef void note_fork() noexcept nogil:
    global forked
    forked = True


cdef int find(const char* name, void* entry) except -1:
    cdef int code = cu.cuGetProcAddress(name, <void**>entry, DIRECT_ABI, cu.CU_GET_PROC_ADDRESS_LEGACY_STREAM, NULL)
    if code == DRIVER_OK and (<void**>entry)[0] == NULL:
        code = cu.CUDA_ERROR_NOT_FOUND
    return check_driver(code, f"cuGetProcAddress({name.decode()})")


cdef int find_real(const char* name, str symbol, void* entry) except -1:
    (<size_t*>entry)[0] = interposer.real_address_of(symbol)
    return (<size_t*>entry)[0] == 0 and find(name, entry)


cdef int find_direct_calls() except -1:
    find("cuCtxGetId", &direct.context_id)
    find("cuCtxGetCurrent", &direct.current_context)
    find("cuThreadExchangeStreamCaptureMode", &direct.exchange_capture_mode)
    find("cuStreamIsCapturing", &direct.is_capturing)
    find("cuStreamGetId", &direct.stream_id)
    find("cuStreamQuery", &direct.stream_query)
    find("cuEventRecord", &direct.event_record)
    find("cuEventQuery", &direct.event_query)
    find("cuStreamGetCaptureInfo", &direct.capture_info)
    find("cuMemPrefetchAsync", &direct.prefetch)
    find("cuMemAdvise", &direct.advise)
    find_real("cuMemAlloc", "cuMemAlloc_v2", &direct.allocate)
    find_real("cuMemCreate", "cuMemCreate", &direct.page_create)
    find_real("cuMemMap", "cuMemMap", &direct.page_map)
    find_real("cuMemSetAccess", "cuMemSetAccess", &direct.set_access)
    find_real("cuStreamCreate", "cuStreamCreate", &direct.stream_create)
    find_real("cuMemGetInfo", "cuMemGetInfo_v2", &direct.memory_info)
    find_real("cuCtxEnablePeerAccess", "cuCtxEnablePeerAccess", &direct.enable_peer)
    cu.cuGetProcAddress("cuCtxRecordEvent", <void**>&direct.event_record_context, 12050, 0, NULL)
    if direct.event_record_context != NULL:
        cu.cuGetProcAddress("cuStreamGetCtx", <void**>&direct.stream_contexts, 12050, 0, NULL)
    return 0


cdef inline cu.CUstream native(void* stream) noexcept nogil:
    """Under CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM=1, cydriver would take NULL for the calling thread's stream."""
    return <cu.CUstream>(stream if stream != NULL else <void*>LEGACY_STREAM)


cdef bint has_attribute(int ordinal, cu.CUdevice_attribute attribute) noexcept nogil:
    cdef int value = 0
    return <int>cu.cuDeviceGetAttribute(&value, attribute, ordinal) == DRIVER_OK and value != 0


cdef void keep(const Context* context) noexcept nogil:
    """Both `retain` and `release`: a primary context is held for good, and a private one cannot be held."""


cdef bint is_alive(const Context* context) noexcept nogil:
    cdef unsigned long long id = 0
    return not forked and direct.context_id(<cu.CUcontext>context.handle, &id) == DRIVER_OK and id == context.id


cdef inline bint is_current(const Context* context) noexcept nogil:
    cdef cu.CUcontext current = NULL
    direct.current_context(&current)
    return <void*>current == context.handle


cdef int enter(const Context* context, Scope* scope) noexcept nogil:
    cdef cu.CUstreamCaptureMode mode = cu.CU_STREAM_CAPTURE_MODE_RELAXED
    cdef int code
    if not is_alive(context):  # its handle may be another context's by now
        return DRIVER_NOT_INITIALIZED if forked else DRIVER_CONTEXT_DESTROYED
    scope.pushed = not is_current(context)
    if scope.pushed:
        code = cu.cuCtxPushCurrent(<cu.CUcontext>context.handle)
        if code != DRIVER_OK:
            return code
    direct.exchange_capture_mode(&mode)
    scope.capture_mode = mode
    return DRIVER_OK


cdef void leave(const Context* context, Scope* scope) noexcept nogil:
    cdef cu.CUstreamCaptureMode mode = <cu.CUstreamCaptureMode>scope.capture_mode
    cdef cu.CUcontext popped
    direct.exchange_capture_mode(&mode)
    if scope.pushed:
        cu.cuCtxPopCurrent(&popped)


cdef int synchronize(const Context* context) noexcept nogil:
    return cu.cuCtxSynchronize()


cdef int memory_info(const Context* context, size_t* free, size_t* total) noexcept nogil:
    return direct.memory_info(free, total)


cdef bint can_reach(const Context* context, const Context* owner) noexcept nogil:
    cdef int answer = context.ordinal == owner.ordinal
    if not answer and not forked:
        cu.cuDeviceCanAccessPeer(&answer, context.ordinal, owner.ordinal)
    return answer != 0


cdef int enable_peer(const Context* context, const Context* owner) noexcept nogil:
    cdef int code = direct.enable_peer(<cu.CUcontext>owner.handle, 0)
    return DRIVER_OK if code == <int>cu.CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED else code


cdef int allocate(const Context* context, MemoryKind kind, size_t nbytes, uintptr_t* address) noexcept nogil:
    cdef cu.CUdeviceptr pointer = 0
    cdef void* host = NULL
    cdef int code = DRIVER_INVALID_VALUE
    if kind == DEVICE_MEMORY:
        code = direct.allocate(&pointer, nbytes)
    elif kind == MANAGED_MEMORY:
        code = cu.cuMemAllocManaged(&pointer, nbytes, cu.CU_MEM_ATTACH_GLOBAL)
    elif kind == PINNED_MEMORY:
        code = cu.cuMemHostAlloc(&host, nbytes, cu.CU_MEMHOSTALLOC_PORTABLE | cu.CU_MEMHOSTALLOC_DEVICEMAP)
        pointer = <uintptr_t>host
    if code == DRIVER_OK:
        address[0] = pointer
    return code


cdef int free(const Context* context, MemoryKind kind, uintptr_t address) noexcept nogil:
    if kind == PINNED_MEMORY:
        return cu.cuMemFreeHost(<void*>address)
    return cu.cuMemFree(address)


cdef int ipc_handle(const Context* context, uintptr_t address, char* handle) noexcept nogil:
    cdef cu.CUipcMemHandle exported
    memset(&exported, 0, sizeof(exported))
    cdef int code = cu.cuIpcGetMemHandle(&exported, address)
    memcpy(handle, &exported, IPC_HANDLE_BYTES)
    return code


cdef int pointer_kind(const Context* context, uintptr_t address, MemoryKind* kind) noexcept nogil:
    cdef unsigned memory_type = 0, is_managed = 0
    cdef cu.CUpointer_attribute[2] attributes = [
        cu.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, cu.CU_POINTER_ATTRIBUTE_IS_MANAGED
    ]
    cdef void* values[2]
    values[0] = &memory_type
    values[1] = &is_managed
    cdef int code = cu.cuPointerGetAttributes(2, attributes, values, address)  # zeroes for an unknown address
    if is_managed:
        kind[0] = MANAGED_MEMORY
    elif memory_type == <unsigned>cu.CU_MEMORYTYPE_DEVICE:
        kind[0] = DEVICE_MEMORY
    else:
        kind[0] = PINNED_MEMORY if memory_type == <unsigned>cu.CU_MEMORYTYPE_HOST else PAGEABLE_MEMORY
    return code


cdef int address_reserve(const Context* context, size_t nbytes, uintptr_t* address) noexcept nogil:
    return cu.cuMemAddressReserve(<cu.CUdeviceptr*>address, nbytes, context.granularity, 0, 0)


cdef int address_free(const Context* context, uintptr_t address, size_t nbytes) noexcept nogil:
    return DRIVER_NOT_INITIALIZED if forked else cu.cuMemAddressFree(address, nbytes)


cdef void page_properties(const Context* context, cu.CUmemAllocationProp* properties) noexcept nogil:
    """Pages that NCCL can export and a network card can reach, where the device allows it."""
    memset(properties, 0, sizeof(cu.CUmemAllocationProp))
    properties.type = cu.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cu.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = context.ordinal
    if has_attribute(context.ordinal, cu.CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED):
        properties.requestedHandleTypes = cu.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
    if has_attribute(context.ordinal, cu.CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED):
        properties.allocFlags.gpuDirectRDMACapable = True


cdef int page_create(const Context* context, size_t nbytes, uint64_t* page) noexcept nogil:
    cdef cu.CUmemAllocationProp properties
    page_properties(context, &properties)
    return direct.page_create(page, nbytes, &properties, 0)


cdef void host_page_properties(const Context* context, cu.CUmemAllocationProp* properties) noexcept nogil:
    """On the NUMA node nearest to the card. A machine without such nodes reports -1, and takes 0."""
    cdef int node = 0
    cu.cuDeviceGetAttribute(&node, cu.CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID, context.ordinal)
    memset(properties, 0, sizeof(cu.CUmemAllocationProp))
    properties.type = cu.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cu.CU_MEM_LOCATION_TYPE_HOST_NUMA
    properties.location.id = max(node, 0)


cdef int host_page_create(const Context* context, size_t nbytes, uint64_t* page) noexcept nogil:
    cdef cu.CUmemAllocationProp properties
    host_page_properties(context, &properties)
    return cu.cuMemCreate(<cu.CUmemGenericAllocationHandle*>page, nbytes, &properties, 0)


cdef int page_export(const Context* context, uint64_t page, int* descriptor) noexcept nogil:
    return cu.cuMemExportToShareableHandle(descriptor, page, cu.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0)


cdef int page_import(const Context* context, int descriptor, size_t nbytes, uint64_t* page) noexcept nogil:
    return cu.cuMemImportFromShareableHandle(<cu.CUmemGenericAllocationHandle*>page, <void*><uintptr_t>descriptor,
                                             cu.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR)


cdef size_t pinnable_bytes(const Context* context) noexcept nogil:
    return host_memory.pinnable_bytes("")


cdef int page_release(const Context* context, uint64_t page) noexcept nogil:
    return DRIVER_NOT_INITIALIZED if forked else cu.cuMemRelease(page)


cdef int page_map(const Context* context, uintptr_t address, size_t nbytes, uint64_t page) noexcept nogil:
    return direct.page_map(address, nbytes, 0, page, 0)


cdef int page_unmap(const Context* context, uintptr_t address, size_t nbytes) noexcept nogil:
    return DRIVER_NOT_INITIALIZED if forked else cu.cuMemUnmap(address, nbytes)


cdef int set_access(const Context* context, uintptr_t address, size_t nbytes, int ordinal) noexcept nogil:
    cdef cu.CUmemAccessDesc grant
    cdef cu.CUmemAllocationProp host
    memset(&grant, 0, sizeof(grant))
    grant.location.type = cu.CU_MEM_LOCATION_TYPE_DEVICE
    grant.location.id = ordinal
    if ordinal == HOST_LOCATION:
        host_page_properties(context, &host)
        grant.location = host.location
    grant.flags = cu.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    return direct.set_access(address, nbytes, &grant, 1)


cdef int check_askable(const Context* context, void* stream) noexcept nogil:
    """With another context current, the driver would answer for that one's default streams."""
    if forked:
        return DRIVER_NOT_INITIALIZED
    return DRIVER_OK if <uintptr_t>stream > PER_THREAD_STREAM or is_current(context) else DRIVER_INVALID_CONTEXT


cdef int stream_capture_status(const Context* context, void* stream, CaptureStatus* status) noexcept nogil:
    status[0] = NOT_CAPTURING
    if <uintptr_t>stream > PER_THREAD_STREAM and not forked:  # every hit on a created stream: a jump into the driver
        return direct.is_capturing(<cu.CUstream>stream, status)
    return check_askable(context, stream) or direct.is_capturing(native(stream), status)


cdef int stream_id(const Context* context, void* stream, uint64_t* id) noexcept nogil:
    return check_askable(context, stream) or direct.stream_id(native(stream), <unsigned long long*>id)


cdef bint stream_is_plausible(const Context* context, void* stream) noexcept nogil:
    """A CUstream is a pointer that the driver follows unchecked. This stops the usual slips, not every one."""
    if <uintptr_t>stream <= PER_THREAD_STREAM:
        return True
    if <uintptr_t>stream < LOWEST_ADDRESS or <uintptr_t>stream % sizeof(void*):
        return False
    # The kernel reads the address as a path, and reports a fault where reading it here would crash.
    return access(<const char*>stream, F_OK) == 0 or errno != EFAULT


cdef int stream_check_context(const Context* context, void* stream) noexcept nogil:
    cdef cu.CUcontext owner = NULL
    cdef cu.CUgreenCtx green = NULL
    if <uintptr_t>stream <= PER_THREAD_STREAM:
        return DRIVER_OK
    cdef int code = cu.cuStreamGetCtx(native(stream), &owner)
    if <void*>owner != context.handle and direct.stream_contexts != NULL:
        # A green context is a share of the primary one's processors, and has its memory and events. For the stream of
        # one, the first call names the green context and this one the primary.
        code = direct.stream_contexts(native(stream), &owner, &green)
    return DRIVER_INVALID_CONTEXT if code == DRIVER_OK and <void*>owner != context.handle else code


cdef int stream_create(const Context* context, bint blocking, void** stream) noexcept nogil:
    return direct.stream_create(stream, cu.CU_STREAM_DEFAULT if blocking else cu.CU_STREAM_NON_BLOCKING)


cdef int stream_destroy(const Context* context, void* stream) noexcept nogil:
    return cu.cuStreamDestroy(native(stream))


cdef int stream_query(const Context* context, void* stream) noexcept nogil:
    return direct.stream_query(native(stream))


cdef int stream_synchronize(const Context* context, void* stream) noexcept nogil:
    return cu.cuStreamSynchronize(native(stream))


cdef int stream_wait_event(const Context* context, void* stream, void* event) noexcept nogil:
    return cu.cuStreamWaitEvent(native(stream), <cu.CUevent>event, 0)


cdef int event_create(const Context* context, void** event) noexcept nogil:
    return cu.cuEventCreate(<cu.CUevent*>event, cu.CU_EVENT_DISABLE_TIMING)


cdef int event_destroy(const Context* context, void* event) noexcept nogil:
    return cu.cuEventDestroy(<cu.CUevent>event)


cdef int event_record(const Context* context, void* event, void* stream) noexcept nogil:
    return direct.event_record(<cu.CUevent>event, native(stream))


cdef int event_record_context(const Context* context, void* event) noexcept nogil:
    if direct.event_record_context == NULL:
        return DRIVER_NOT_SUPPORTED
    return direct.event_record_context(<cu.CUcontext>context.handle, <cu.CUevent>event)


cdef int event_query(const Context* context, void* event) noexcept nogil:
    return direct.event_query(<cu.CUevent>event)


cdef int event_synchronize(const Context* context, void* event) noexcept nogil:
    return cu.cuEventSynchronize(<cu.CUevent>event)


cdef int active_capture(void* stream, uint64_t* id, cu.CUgraph* graph) noexcept nogil:
    cdef CaptureStatus status = NOT_CAPTURING
    cdef int code = direct.capture_info(native(stream), &status, id, graph, NULL, NULL)
    if code != DRIVER_OK or status == CAPTURING:
        return code
    return <int>cu.CUDA_ERROR_ILLEGAL_STATE if status == NOT_CAPTURING else DRIVER_CAPTURE_INVALIDATED


cdef int capture_id(const Context* context, void* stream, uint64_t* id) noexcept nogil:
    return active_capture(stream, id, NULL)


cdef struct UserObject:
    Destructor destructor           # NULL if the graph never took it
    void* data


cdef void destroy_user_object(void* pointer) noexcept nogil:
    cdef UserObject* user_object = <UserObject*>pointer
    if user_object.destructor != NULL:
        user_object.destructor(user_object.data)
    stdlib.free(user_object)


cdef int capture_retain(const Context* context, void* stream, Destructor destructor, void* data) noexcept nogil:
    cdef cu.CUgraph graph = NULL
    cdef cu.CUuserObject handle = NULL
    cdef int code = active_capture(stream, NULL, &graph)
    if code != DRIVER_OK:
        return code
    cdef UserObject* user_object = <UserObject*>stdlib.calloc(1, sizeof(UserObject))
    if user_object == NULL:
        return cu.CUDA_ERROR_OUT_OF_MEMORY
    code = cu.cuUserObjectCreate(
        &handle, user_object, <cu.CUhostFn>destroy_user_object, 1, cu.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
    )
    if code != DRIVER_OK:
        stdlib.free(user_object)
        return code
    code = cu.cuGraphRetainUserObject(graph, handle, 1, 0)
    if code == DRIVER_OK:
        user_object[0] = UserObject(destructor, data)
    cu.cuUserObjectRelease(handle, 1)
    return code


cdef int copy_async(const Context* context, uintptr_t dst, uintptr_t src, size_t nbytes, void* stream) noexcept nogil:
    return cu.cuMemcpyAsync(dst, src, nbytes, native(stream))


cdef int fill_async(const Context* context, uintptr_t dst, uint64_t value, size_t itemsize, size_t count,
                    void* stream) noexcept nogil:
    cdef cu.CUstream queue = native(stream)
    cdef unsigned low = <unsigned>value, high = <unsigned>(value >> 32)
    if itemsize == 1:
        return cu.cuMemsetD8Async(dst, <unsigned char>value, count, queue)
    if itemsize == 2:
        return cu.cuMemsetD16Async(dst, <unsigned short>value, count, queue)
    if itemsize == 4:
        return cu.cuMemsetD32Async(dst, low, count, queue)
    if itemsize != 8:
        return DRIVER_INVALID_VALUE
    # The driver has no 64-bit fill: write the low half everywhere, then the high half as a column of every other word.
    cdef int code = cu.cuMemsetD32Async(dst, low, 2 * count, queue)
    if code != DRIVER_OK or high == low or count == 0:
        return code
    return cu.cuMemsetD2D32Async(dst + 4, 8, high, 1, count, queue)


cdef int host_register(const Context* context, uintptr_t address, size_t nbytes, bint read_only) noexcept nogil:
    cdef unsigned flags = cu.CU_MEMHOSTREGISTER_PORTABLE | cu.CU_MEMHOSTREGISTER_DEVICEMAP
    if read_only and has_attribute(context.ordinal, cu.CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED):
        flags |= cu.CU_MEMHOSTREGISTER_READ_ONLY
    return cu.cuMemHostRegister(<void*>address, nbytes, flags)


cdef int host_unregister(const Context* context, uintptr_t address) noexcept nogil:
    return cu.cuMemHostUnregister(<void*>address)


cdef int prefetch_async(const Context* context, uintptr_t address, size_t nbytes, int location,
                        void* stream) noexcept nogil:
    return direct.prefetch(address, nbytes, location, native(stream))


cdef int advise(const Context* context, uintptr_t address, size_t nbytes, int advice, int location) noexcept nogil:
    return direct.advise(address, nbytes, advice, location)


cdef const Gate* (*interposers_gate)() noexcept nogil


cdef const Gate* gate(const Context* context) noexcept nogil:
    """Without an event over the context, a wait behind the closed gate could not be given up."""
    return interposers_gate() if interposers_gate != NULL and direct.event_record_context != NULL else NULL


cdef void let_work_run(const Context* context) noexcept nogil:
    usleep(20)


table.retain = keep
table.release = keep
table.is_alive = is_alive
table.enter = enter
table.leave = leave
table.synchronize = synchronize
table.memory_info = memory_info
table.can_reach = can_reach
table.enable_peer = enable_peer
table.allocate = allocate
table.free = free
table.ipc_handle = ipc_handle
table.pointer_kind = pointer_kind
table.address_reserve = address_reserve
table.address_free = address_free
table.page_create = page_create
table.page_release = page_release
table.page_map = page_map
table.page_unmap = page_unmap
table.set_access = set_access
table.stream_capture_status = stream_capture_status
table.stream_id = stream_id
table.stream_is_plausible = stream_is_plausible
table.stream_check_context = stream_check_context
table.stream_create = stream_create
table.stream_destroy = stream_destroy
table.stream_query = stream_query
table.stream_synchronize = stream_synchronize
table.stream_wait_event = stream_wait_event
table.event_create = event_create
table.event_destroy = event_destroy
table.event_record = event_record
table.event_record_context = event_record_context
table.event_query = event_query
table.event_synchronize = event_synchronize
table.capture_id = capture_id
table.capture_retain = capture_retain
table.copy_async = copy_async
table.fill_async = fill_async
table.host_register = host_register
table.host_unregister = host_unregister
table.prefetch_async = prefetch_async
table.advise = advise
table.host_page_create = host_page_create
table.pinnable_bytes = pinnable_bytes
table.page_export = page_export
table.page_import = page_import
table.gate = gate
table.let_work_run = let_work_run
