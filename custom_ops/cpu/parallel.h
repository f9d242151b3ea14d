// Loops over the threads of a pool that stays awake between the kernels of a step.
#pragma once

#include <algorithm>

#include "workspace.h"

namespace fdvl {

using TaskFunction = void (*)(const void* closure, int task, int thread);

void run_tasks(int threads, int tasks, TaskFunction function, const void* closure);

// Calls body(task, thread) for every task, handed out in order; `thread` is below `threads`.
template <class Body>
void parallel_for(int threads, int tasks, const Body& body) {
  const TaskFunction call = [](const void* closure, int task, int thread) {
    (*static_cast<const Body*>(closure))(task, thread);
  };
  run_tasks(threads, tasks, call, &body);
}

// Calls body(row, thread) for every row, in tasks large enough to be worth handing over.
template <class Body>
void parallel_rows(int threads, int rows, int row_width, const Body& body) {
  const int rows_per_task = divide_up(16384, std::max(row_width, 1));
  parallel_for(threads, divide_up(rows, rows_per_task), [&](int task, int thread) {
    const int end = std::min(rows, (task + 1) * rows_per_task);
    for (int row = task * rows_per_task; row < end; ++row) body(row, thread);
  });
}

}  // namespace fdvl
