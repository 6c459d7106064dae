// CUDA's driver API and HIP's module API, over two cards that run the modules of bin/nvcc. As on
// real cards, a module belongs to the card that was current when it was loaded, a new thread has no
// CUDA context, and HIP remembers a thread's last error.

#include <dlfcn.h>

#include <cstdint>
#include <cstdlib>
#include <string>
#include <utility>
#include <vector>

#include "include/module.h"

namespace {

constexpr int kCards = 2, kNoCard = -1;
constexpr uintptr_t kFirstStream = 0x5eed00005eed;  // as in emulated.py; wider than an int

struct Context {
  int card;
};

struct Module {
  void* library;
  int card;
};

struct Function {
  const emulation::EntryPoint* entry;
  int card;
};

struct Launch {
  const Function* function;
  unsigned grid_x, grid_y, threads;
  std::string argument;
};

Context contexts[kCards] = {{0}, {1}};
bool initialised, capturing;
std::vector<Launch> graph;
thread_local Context* current_context;
thread_local int current_device, last_hip_error;
thread_local std::string last_message;

int status_of(emulation::Error error) {
  if (error) last_message = error;
  return error != nullptr;
}

int hip_status(int status) { return status ? last_hip_error = status : 0; }

int cuda_card() { return current_context ? current_context->card : kNoCard; }

int load(int card, Module** module, const char* path) {
  if (card == kNoCard) return status_of("invalid device context");
  if (const char* planted = getenv("EMULATED_DRIVER_ERROR")) return status_of(planted);
  void* library = dlopen(path, RTLD_NOW);
  if (!library) return status_of("device kernel image is invalid");
  *module = new Module{library, card};
  return 0;
}

int find(int card, Function** function, const Module* module, const char* name) {
  if (card != module->card) return status_of("the module is on another card");
  void* entry = dlsym(module->library, (std::string(name) + "_emulated").c_str());
  if (!entry) return status_of("named symbol not found");
  *function = new Function{static_cast<emulation::EntryPoint*>(entry), card};
  return 0;
}

int run(const Launch& launch) {
  return status_of(launch.function->entry->run(launch.grid_x, launch.grid_y, launch.threads,
                                               launch.argument.data()));
}

int queue(int card, const Function* function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
          unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes, void* stream,
          void** arguments, void** extra) {
  if (card != function->card) return status_of("the function is on another card");
  if (uintptr_t(stream) != kFirstStream + card) return status_of("not the current stream");
  if (grid_z != 1 || block_y != 1 || block_z != 1 || shared_bytes || extra)
    return status_of("a kind of launch that is not emulated");
  std::string argument(static_cast<char*>(arguments[0]), function->entry->argument_size);
  Launch launch{function, grid_x, grid_y, block_x, argument};
  if (!capturing) return run(launch);
  graph.push_back(launch);
  return 0;
}

}  // namespace

extern "C" {

int cuInit(unsigned flags) {
  initialised = flags == 0;
  return 0;
}

int cuDriverGetVersion(int* version) {
  *version = 13000;
  return 0;
}

int cuDeviceGet(int* device, int ordinal) {
  if (!initialised) return status_of("initialization error");
  *device = 100 + ordinal;  // a handle, which need not be the ordinal
  return status_of(ordinal < kCards ? nullptr : "invalid device ordinal");
}

int cuDevicePrimaryCtxRetain(Context** context, int device) {
  if (device < 100) return status_of("invalid device");
  *context = &contexts[device - 100];
  return 0;
}

int cuCtxGetCurrent(Context** context) {
  *context = current_context;
  return 0;
}

int cuCtxSetCurrent(Context* context) {
  current_context = context;
  return 0;
}

int cuModuleLoad(Module** module, const char* path) { return load(cuda_card(), module, path); }

int cuModuleGetFunction(Function** function, Module* module, const char* name) {
  return find(cuda_card(), function, module, name);
}

int cuLaunchKernel(Function* function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                   unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                   void* stream, void** arguments, void** extra) {
  return queue(cuda_card(), function, grid_x, grid_y, grid_z, block_x, block_y, block_z,
               shared_bytes, stream, arguments, extra);
}

int cuGetErrorString(int, const char** message) {
  *message = last_message.c_str();
  return 0;
}

int hipDriverGetVersion(int* version) {
  *version = 60443482;
  return 0;
}

int hipGetDevice(int* device) {
  *device = current_device;
  return 0;
}

int hipSetDevice(int device) {
  if (device >= kCards) return hip_status(status_of("invalid device ordinal"));
  current_device = device;
  return 0;
}

int hipModuleLoad(Module** module, const char* path) {
  return hip_status(load(current_device, module, path));
}

int hipModuleGetFunction(Function** function, Module* module, const char* name) {
  return hip_status(find(current_device, function, module, name));
}

int hipModuleLaunchKernel(Function* function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                          unsigned block_x, unsigned block_y, unsigned block_z,
                          unsigned shared_bytes, void* stream, void** arguments, void** extra) {
  return hip_status(queue(current_device, function, grid_x, grid_y, grid_z, block_x, block_y,
                          block_z, shared_bytes, stream, arguments, extra));
}

const char* hipGetErrorString(int) { return last_message.c_str(); }

int hipGetLastError() { return std::exchange(last_hip_error, 0); }

// The tests call these where torch would capture and replay a graph.

void begin_capture() {
  graph.clear();
  capturing = true;
}

void end_capture() { capturing = false; }

int replay() {
  for (const Launch& launch : graph)
    if (int status = run(launch)) return status;
  return 0;
}
}
