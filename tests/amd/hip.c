// Stands in for HIP, with HIP's own declarations. Its code objects are host libraries that were built with host.h.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <elf.h>
#include <hip/hip_runtime_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

struct ihipModuleSymbol_t {
  void *kernel;
  void (*run_grid)(void *kernel, void **parameters, const unsigned *grid, unsigned threads);
  int device;
};

static const char *const PROCESSORS[] = {"gfx942:sramecc+:xnack-", "gfx90a:sramecc+:xnack-", "gfx1100"};
static _Thread_local int current;

const char *hipGetErrorString(hipError_t error) { return error == hipErrorOutOfMemory ? "out of memory" : "invalid"; }
hipError_t hipRuntimeGetVersion(int *version) { return *version = 60200000, hipSuccess; }
hipError_t hipGetDeviceCount(int *count) { return *count = 3, hipSuccess; }
hipError_t hipGetDevice(int *device) { return *device = current, hipSuccess; }
hipError_t hipSetDevice(int device) { return current = device, hipSuccess; }
hipError_t hipDeviceSynchronize(void) { return hipSuccess; }
hipError_t hipMalloc(void **at, size_t bytes) { return posix_memalign(at, 256, bytes) ? hipErrorOutOfMemory : hipSuccess; }
hipError_t hipFree(void *at) { return free(at), hipSuccess; }

hipError_t hipGetDeviceProperties(hipDeviceProp_t *properties, int device) {
  *properties = (hipDeviceProp_t){
      .name = "Mock", .totalGlobalMem = 192ul << 30, .sharedMemPerBlock = 65536, .regsPerBlock = 65537, .major = 9,
      .minor = 4, .multiProcessorCount = 304, .clockRate = 2100, .memoryClockRate = 1300, .memoryBusWidth = 8192};
  return strcpy(properties->gcnArchName, PROCESSORS[device]), hipSuccess;
}

hipError_t hipMemcpyAsync(void *to, const void *from, size_t bytes, hipMemcpyKind kind, hipStream_t stream) {
  return memcpy(to, from, bytes), kind == hipMemcpyDefault ? hipSuccess : hipErrorInvalidValue;
}

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode *mode) {
  static _Thread_local hipStreamCaptureMode own;
  hipStreamCaptureMode given = *mode;
  return *mode = own, own = given, (*mode | own) == hipStreamCaptureModeRelaxed ? hipSuccess : hipErrorInvalidValue;
}

hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus *status) {
  return *status = hipStreamCaptureStatusNone, hipSuccess;
}

hipError_t hipModuleLoadData(hipModule_t *module, const void *image) {
  const Elf64_Ehdr *header = image;
  char path[32];
  int file = memfd_create("module", 0);
  if (write(file, image, header->e_shoff + header->e_shnum * header->e_shentsize) < 0) return hipErrorInvalidImage;
  snprintf(path, sizeof path, "/proc/self/fd/%d", file);
  return (*module = dlopen(path, RTLD_NOW)) ? hipSuccess : hipErrorInvalidImage;
}

hipError_t hipModuleGetFunction(hipFunction_t *function, hipModule_t module, const char *name) {
  *function = malloc(sizeof **function);
  **function = (struct ihipModuleSymbol_t){dlsym(module, name), dlsym(module, "run_grid"), current};
  return (*function)->kernel ? hipSuccess : hipErrorNotFound;
}

hipError_t hipFuncGetAttribute(int *value, hipFunction_attribute which, hipFunction_t function) {
  *value = which == HIP_FUNC_ATTRIBUTE_NUM_REGS ? 77 : which == HIP_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES ? 0 : -1;
  return hipSuccess;
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned x, unsigned y, unsigned z, unsigned threads,
                                 unsigned down, unsigned deep, unsigned shared, hipStream_t stream, void **parameters,
                                 void **extra) {
  if (function->device != current || threads > 1024 || down != 1 || deep != 1 || shared || extra) return hipErrorInvalidValue;
  return function->run_grid(function->kernel, parameters, (unsigned[]){x, y, z}, threads), hipSuccess;
}

hipError_t hipModuleLaunchCooperativeKernel(hipFunction_t function, unsigned x, unsigned y, unsigned z, unsigned threads,
                                            unsigned down, unsigned deep, unsigned shared, hipStream_t stream,
                                            void **parameters) {
  return hipModuleLaunchKernel(function, x, y, z, threads, down, deep, shared, stream, parameters, 0);
}
