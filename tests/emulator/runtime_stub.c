// Stands in for the CUDA runtime calls that the DSL's host code makes, and hands each launch to
// Python. A kernel's handle is its name.
#include <string.h>

enum { MULTIPROCESSORS = 16, SHARED_PER_MULTIPROCESSOR = 81, SHARED_PER_BLOCK = 97 };

int (*launch_hook)(void *config, const char *kernel, void **arguments);
int multiprocessors;

int _cudaLaunchKernelEx(void *config, const char *kernel, void **arguments) {
  return launch_hook(config, kernel, arguments);
}

int _cudaLibraryLoadData(void **library) {
  *library = (void *)1;
  return 0;
}

int _cudaLibraryGetKernel(char **kernel, void *library, const char *name) {
  *kernel = strdup(name);
  return 0;
}

int _cudaGetDevice(int *device) {
  *device = 0;
  return 0;
}

// The emulator holds a launch to the part's own limit, so shared memory is generous here.
int _cudaDeviceGetAttribute(int *value, int attribute, int device) {
  int is_shared = attribute == SHARED_PER_MULTIPROCESSOR || attribute == SHARED_PER_BLOCK;
  *value = is_shared ? 1 << 20 : attribute == MULTIPROCESSORS ? multiprocessors : 0;
  return 0;
}

int _cuKernelGetAttribute(int *value) {
  *value = 0;
  return 0;
}

int _cudaSetDevice(void) { return 0; }
int _cudaFuncSetAttribute(void) { return 0; }
int _cudaKernelSetAttributeForDevice(void) { return 0; }
void CuteDSLRT_TVMFFISetRaisedCudaError(void) {}
void cuda_dialect_unload_library_once(void) {}

int cuda_dialect_init_library_once(void **state, int (*init)(void **), int (*load)(void **, int)) {
  return *state ? 0 : init(state) || load(state, 0);
}
