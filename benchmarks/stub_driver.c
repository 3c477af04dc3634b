// A CUDA driver that accepts everything and does nothing, so that Triton's real loader and launcher can be timed
// without a GPU. It describes an H100. Calls that only need to succeed share one body.
#include <stddef.h>
#include <stdint.h>

#define SUCCEEDS(name) int name() { return 0; }
#define GIVES_HANDLE(name) int name(void **handle) { *handle = (void *)16; return 0; }

SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuLaunchKernelEx)
SUCCEEDS(cuGraphLaunch)
SUCCEEDS(cuInit)
GIVES_HANDLE(cuCtxGetCurrent)
GIVES_HANDLE(cuDevicePrimaryCtxRetain)
GIVES_HANDLE(cuModuleLoadData)
GIVES_HANDLE(cuModuleGetFunction)

int cuCtxGetDevice(int *device) { return *device = 0; }
int cuDeviceGet(int *device) { return *device = 0; }
int cuCtxGetLimit(size_t *limit) { return *limit = 0; }
int cuStreamIsCapturing(void *stream, int *status) { return *status = 0; }

int cuDriverGetVersion(int *version) {
    *version = 13020;
    return 0;
}

int cuGetErrorString(int error, const char **text) {
    *text = "an error of the stub driver";
    return 0;
}

int cuDeviceGetAttribute(int *value, int attribute) {
    enum { WARP_SIZE = 10, REGISTERS = 12, MULTIPROCESSORS = 16 };
    // The others that Triton asks for are sizes of shared memory, or clock rates that nothing uses.
    *value = attribute == WARP_SIZE ? 32 : attribute == REGISTERS ? 65536 : attribute == MULTIPROCESSORS ? 132 : 227 << 10;
    return 0;
}

int cuFuncGetAttribute(int *value, int attribute) {
    enum { MAX_THREADS = 0 };
    *value = attribute == MAX_THREADS ? 1024 : 0;
    return 0;
}

// The host's memory stands for the card's.
int cuPointerGetAttribute(uint64_t *on_device, int attribute, uint64_t pointer) {
    *on_device = pointer;
    return 0;
}
