// Just enough of the CUDA driver for Triton to load a kernel and launch it. A launch runs nothing:
// it keeps the grid, the stream and the bytes of each parameter, whose sizes the test has set.
#include <cuda.h>
#include <string.h>

int parameter_count, parameter_sizes[4096];
unsigned long long parameters[4096], launch[4];

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction f, void **given, void **extra) {
    launch[0] = (unsigned long long)config->gridDimX * config->gridDimY * config->gridDimZ;
    launch[1] = config->blockDimX;
    launch[2] = config->sharedMemBytes;
    launch[3] = (unsigned long long)config->hStream;
    for (int i = 0; i < parameter_count; i++) {
        parameters[i] = 0;
        memcpy(&parameters[i], given[i], parameter_sizes[i]);
    }
    return 0;
}

CUresult cuCtxGetCurrent(CUcontext *context) { *context = (CUcontext)1; return 0; }
CUresult cuDeviceGet(CUdevice *device, int index) { *device = index; return 0; }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute a, CUdevice d) { *value = 232448; return 0; }
CUresult cuModuleLoadData(CUmodule *module, const void *image) { *module = (CUmodule)1; return 0; }
CUresult cuModuleUnload(CUmodule module) { return 0; }
CUresult cuModuleGetFunction(CUfunction *f, CUmodule m, const char *name) { *f = (CUfunction)2; return 0; }
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute a, CUfunction f) { *value = 1024; return 0; }
CUresult cuFuncSetAttribute(CUfunction f, CUfunction_attribute a, int value) { return 0; }
CUresult cuFuncSetCacheConfig(CUfunction f, CUfunc_cache config) { return 0; }
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute a, CUdeviceptr pointer) {
    *(CUdeviceptr *)value = pointer;
    return 0;
}
