#include <cuda.h>

#if CUDA_VERSION < 12000
#error "smalti's kernels need CUDA 12.0 or later"
#endif

#pragma GCC diagnostic ignored "-Woverlength-strings"

#define SMALTI_DRIVER(function, ...) smalti_check(#function, function(__VA_ARGS__))

typedef struct {
  const char *ptx, *symbol;
  /* The compute capabilities that run it: 90 for sm_90. */
  int oldest, newest;
  unsigned threads, shared_bytes, cluster;
  bool is_dependent;
} smalti_code;

static const smalti_code smalti_codes[SMALTI_VARIANTS];

/* What one context has loaded. It is known by its id, since a later context may get a destroyed one's handle. Nothing
   is unloaded or freed, so launches take no lock. */
typedef struct smalti_context {
  unsigned long long id;
  CUfunction functions[SMALTI_VARIANTS];
  struct smalti_context *next;
} smalti_context;

static smalti_context *smalti_contexts;
static pthread_mutex_t smalti_loading = PTHREAD_MUTEX_INITIALIZER;

__attribute__((cold, noinline)) static int smalti_driver_failed(const char *call, CUresult status, const char *log) {
  const char *name = NULL;
  char what[200];
  cuGetErrorName(status, &name);
  __builtin_snprintf(what, sizeof what, "%.60s failed: %.100s%s", call, name ? name : "unknown error", *log ? "\n" : "");
  return smalti_fail((int)status, what, log);
}

SMALTI_HELPER int smalti_check(const char *call, CUresult status) {
  return status == CUDA_SUCCESS ? SMALTI_OK : smalti_driver_failed(call, status, "");
}

static int smalti_check_device(const smalti_code *code) {
  CUdevice device;
  int major, minor, shared_bytes;
  char why[200];
  SMALTI_TRY(SMALTI_DRIVER(cuCtxGetDevice, &device));
  SMALTI_TRY(SMALTI_DRIVER(cuDeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device));
  SMALTI_TRY(SMALTI_DRIVER(cuDeviceGetAttribute, &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device));
  SMALTI_TRY(SMALTI_DRIVER(cuDeviceGetAttribute, &shared_bytes, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
                           device));
  int capability = 10 * major + minor;
  if (code->oldest <= capability && capability <= code->newest && code->shared_bytes <= (unsigned)shared_bytes)
    return SMALTI_OK;
  __builtin_snprintf(why, sizeof why, "the kernel is for sm_%d and needs %u bytes of shared memory; the GPU is sm_%d and has %d",
                     code->oldest, code->shared_bytes, capability, shared_bytes);
  return smalti_fail(SMALTI_WRONG_DEVICE, why, "");
}

static int smalti_load_code(const smalti_code *code, CUfunction *function) {
  SMALTI_TRY(smalti_check_device(code));
  char log[1500] = "";
  CUjit_option options[] = {CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
  void *values[] = {log, (void *)(sizeof log - 1)};
  CUmodule module;
  CUresult status = cuModuleLoadDataEx(&module, code->ptx, 2, options, values);
  if (status != CUDA_SUCCESS) return smalti_driver_failed("cuModuleLoadDataEx", status, log);
  SMALTI_TRY(SMALTI_DRIVER(cuModuleGetFunction, function, module, code->symbol));
  /* A kernel must ask before it uses more than this. */
  if (code->shared_bytes <= 48 << 10) return SMALTI_OK;
  return SMALTI_DRIVER(cuFuncSetAttribute, *function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                       (int)code->shared_bytes);
}

static smalti_context *smalti_find_context(unsigned long long id) {
  smalti_context *context = __atomic_load_n(&smalti_contexts, __ATOMIC_ACQUIRE);
  while (context && context->id != id) context = context->next;
  return context;
}

/* The caller holds `smalti_loading`. */
static int smalti_load_into(unsigned long long id, int variant, CUfunction *function) {
  smalti_context *context = smalti_find_context(id);
  if (!context) {
    context = calloc(1, sizeof *context);
    if (!context) return smalti_fail(SMALTI_OUT_OF_MEMORY, "the host is out of memory", "");
    context->id = id, context->next = smalti_contexts;
    __atomic_store_n(&smalti_contexts, context, __ATOMIC_RELEASE);
  }
  if ((*function = context->functions[variant])) return SMALTI_OK;
  /* While a graph is captured, the driver would otherwise refuse to load, and spoil the capture. */
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  SMALTI_TRY(SMALTI_DRIVER(cuThreadExchangeStreamCaptureMode, &mode));
  int status = smalti_load_code(&smalti_codes[variant], function);
  cuThreadExchangeStreamCaptureMode(&mode);
  if (!status) __atomic_store_n(&context->functions[variant], *function, __ATOMIC_RELEASE);
  return status;
}

/* The variant in the thread's current context. */
static int smalti_function(int variant, CUfunction *function) {
  unsigned long long id;
  CUresult found = cuCtxGetId(NULL, &id);
  if (found != CUDA_SUCCESS) return smalti_driver_failed("cuCtxGetId", found, "Is a context current on this thread?");
  smalti_context *context = smalti_find_context(id);
  if (context && (*function = __atomic_load_n(&context->functions[variant], __ATOMIC_ACQUIRE))) return SMALTI_OK;
  pthread_mutex_lock(&smalti_loading);
  int status = smalti_load_into(id, variant, function);
  pthread_mutex_unlock(&smalti_loading);
  return status;
}

static int smalti_load(void) {
  CUfunction function;
  for (int variant = 0; variant < SMALTI_VARIANTS; variant++) SMALTI_TRY(smalti_function(variant, &function));
  return SMALTI_OK;
}

SMALTI_HELPER int smalti_encode(CUtensorMap *map, CUtensorMapDataType element, unsigned rank, smalti_word base,
                                const cuuint64_t *extents, const cuuint64_t *strides, const cuuint32_t *box,
                                CUtensorMapSwizzle swizzle) {
  static const cuuint32_t steps[] = {1, 1, 1, 1, 1};
  return SMALTI_DRIVER(cuTensorMapEncodeTiled, map, element, rank, (void *)(uintptr_t)base, extents, strides, box, steps,
                       CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                       CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

/* How many blocks stay and walk the grid, which a guard has bounded. If it folds, each takes programs in pairs. */
SMALTI_HELPER unsigned smalti_resident_blocks(const smalti_call *call, unsigned slots, bool folds) {
  unsigned programs = call->grid[0] * call->grid[1] * call->grid[2];
  unsigned units = folds && programs > slots ? (programs + 1) / 2 : programs;
  return units < slots ? units : slots;
}

static int smalti_start(const smalti_code *code, CUfunction function, CUstream stream, smalti_word x, unsigned y,
                        unsigned z, void **parameters) {
  if (x > INT32_MAX || y > 65535 || z > 65535)
    return smalti_fail(SMALTI_BAD_GRID, "a GPU takes under 2**31 blocks along axis 0, and 65535 along the others", "");
  if (!code->is_dependent && code->cluster == 1)
    return SMALTI_DRIVER(cuLaunchKernel, function, (unsigned)x, y, z, code->threads, 1, 1, code->shared_bytes, stream,
                         parameters, NULL);
  CUlaunchAttribute attributes[2];
  memset(attributes, 0, sizeof attributes);
  unsigned count = 0;
  if (code->is_dependent) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[count++].value.programmaticStreamSerializationAllowed = 1;
  }
  if (code->cluster > 1) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attributes[count].value.clusterDim.x = code->cluster;
    attributes[count].value.clusterDim.y = 1;
    attributes[count++].value.clusterDim.z = 1;
  }
  CUlaunchConfig config = {.gridDimX = (unsigned)x, .gridDimY = y, .gridDimZ = z, .blockDimX = code->threads,
                           .blockDimY = 1, .blockDimZ = 1, .sharedMemBytes = code->shared_bytes, .hStream = stream,
                           .attrs = attributes, .numAttrs = count};
  return SMALTI_DRIVER(cuLaunchKernelEx, &config, function, parameters, NULL);
}
