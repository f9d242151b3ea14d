// Runs loops on the threads of a pool that stays awake between the kernels of a step.
#pragma once

#include <algorithm>

#include "workspace.h"

namespace fdvl {

using TaskFunction = void (*)(const void* closure, int task, int thread);

// A task over rows gets at least this many values, so that it is worth handing to another thread.
constexpr int kMinTaskValues = 16384;

// Does the work of `parallel_for`, without a template.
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
  const int rows_per_task = divide_up(kMinTaskValues, std::max(row_width, 1));
  parallel_for(threads, divide_up(rows, rows_per_task), [&](int task, int thread) {
    const int end = std::min(rows, (task + 1) * rows_per_task);
    for (int row = task * rows_per_task; row < end; ++row) body(row, thread);
  });
}

// Names a task of a loop that covers several groups, such as experts or slots.
struct GroupTask {
  int group;
  int index;  // among the group's tasks
};

// Finds a task's group. `task_ends` holds the running total of the groups' tasks.
inline GroupTask locate_task(const int* task_ends, int groups, int task) {
  const int group = int(std::upper_bound(task_ends, task_ends + groups, task) - task_ends);
  const int first_task = group ? task_ends[group - 1] : 0;
  return {group, task - first_task};
}

}  // namespace fdvl
