/* A fake libcuda.so.1, so that tests can call the real cuda-bindings. It prints the calls that it receives. */
#include <stdint.h>
#include <stdio.h>
#include <string.h>

static __thread int context_depth, capture_mode;

#define LOG_CALL(...) \
    (printf(__VA_ARGS__), printf(" (contexts %d, capture mode %d)\n", context_depth, capture_mode), fflush(stdout), 0)

int cuInit(unsigned flags) { return LOG_CALL("init"); }
int cuDriverGetVersion(int *version) { return *version = 13000, 0; }
int cuDeviceGet(int *device, int index) { return *device = index, 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { return *context = (void *)(intptr_t)(100 + device), 0; }
int cuCtxPushCurrent(void *context) {
    return context_depth += (intptr_t)context == 103, puts("push"), fflush(stdout), 0;
}
int cuCtxPopCurrent(void **context) { return context_depth--, 0; }
int cuModuleLoadData(void **module, const char *image) { return *module = (void *)7, LOG_CALL("load %.3s", image + 1); }

int cuModuleGetFunction(void **function, void *module, const char *name) {
    return *function = (void *)8, LOG_CALL("find %s in %d", name, (int)(intptr_t)module);
}

int cuLaunchKernel(void *function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                   unsigned shared, void *stream, uintptr_t **arguments, void **extra) {
    return LOG_CALL("launch %d on %ld as %u %u %u by %u %u %u with %lu %lu", (int)(intptr_t)function, (long)stream, gx,
                    gy, gz, bx, by, bz, *arguments[0], *arguments[1]);
}

int cuMemHostRegister(void *address, size_t size, unsigned flags) {
    return size > 1u << 31 ? 2 /* out of memory */ : LOG_CALL("register %zu at %lu", size, (uintptr_t)address);
}

int cuMemHostUnregister(void *address) { return LOG_CALL("unregister %lu", (uintptr_t)address); }

int cuThreadExchangeStreamCaptureMode(int *mode) {
    int previous_mode = capture_mode;
    return capture_mode = *mode, *mode = previous_mode, 0;
}

#define EXPORT_SYMBOL(name) if (!strcmp(symbol, #name)) *function = name

int cuGetProcAddress_v2(const char *symbol, void **function, int version, uint64_t flags, int *status) {
    *function = NULL;
    EXPORT_SYMBOL(cuInit);
    EXPORT_SYMBOL(cuDriverGetVersion);
    EXPORT_SYMBOL(cuDeviceGet);
    EXPORT_SYMBOL(cuDevicePrimaryCtxRetain);
    EXPORT_SYMBOL(cuCtxPushCurrent);
    EXPORT_SYMBOL(cuCtxPopCurrent);
    EXPORT_SYMBOL(cuModuleLoadData);
    EXPORT_SYMBOL(cuModuleGetFunction);
    EXPORT_SYMBOL(cuLaunchKernel);
    EXPORT_SYMBOL(cuMemHostRegister);
    EXPORT_SYMBOL(cuMemHostUnregister);
    EXPORT_SYMBOL(cuThreadExchangeStreamCaptureMode);
    return 0;
}
