// Stands in for cuda/core/device.cu: one small card of compute capability 8.0.

#include "core/api.h"
#include "emulator.h"

namespace gpuknn {

const char* compiled_architectures() { return "80"; }
int toolkit_version() { return 13000; }
int driver_version() { return 13000; }
int device_count() { return 1; }

Card current_card() {
  return {"CPU emulator", 8, 0, emulator::kMultiprocessors, emulator::kSharedBytes, false};
}

}  // namespace gpuknn
