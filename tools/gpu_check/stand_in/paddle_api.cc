// Defines the functions that binding.py calls, with the GIL held.
#include "paddle_api.h"

using namespace stand_in;

extern "C" void stand_in_connect(void (*allocate)(View*), void (*give)(void*), void (*release)(void*),
                                 void* (*current_stream)()) {
  python = {allocate, give, release, current_stream};
}

// Runs an op. Returns null, or what went wrong.
extern "C" const char* stand_in_run(const char* name, const Argument* arguments, int32_t count) {
  std::vector<Value> values(count);
  for (int i = 0; i < count; ++i) {
    if (arguments[i].count < 0) values[i].number = arguments[i].number;
    for (int j = 0; j < arguments[i].count; ++j) values[i].tensors.emplace_back(arguments[i].views[j]);
  }
  thread_local std::string error;
  try {
    ops.at(name)(values);
    return nullptr;
  } catch (const std::exception& failure) {
    error = failure.what();
    return error.c_str();
  }
}
