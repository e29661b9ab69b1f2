#pragma once

#include <mutex>
#include <string>
#include <vector>

#include "ferrule/context.h"
#include "kernel/backend.h"

namespace ferrule {

/// A kernel with its own copy of its arguments.
struct Step {
  Kernel kernel;
  Queue queue;
  std::vector<uint8_t> args;

  void keep_args(const void* from, size_t bytes) {
    args.assign(static_cast<const uint8_t*>(from), static_cast<const uint8_t*>(from) + bytes);
  }
};

struct Recording::Calls {
  struct Entry {
    const char* op;
    const char* backend;
    std::string kernels;
    std::vector<Step> steps;
  };
  void append(Entry entry, const GraphApi* graphs_of_entry);
  Status run(const Context& context);
  void capture_graphs();

  std::vector<Entry> entries;
  std::mutex mutex;
  const GraphApi* graphs = nullptr;  // Only if all entries are on one device that has them.
  int device = 0;
  bool is_all_cpu = true;
  int64_t replays = 0;
  std::vector<std::unique_ptr<void, void (*)(void*)>> pieces;  // Graphs, to be launched in turn.
};

}  // namespace ferrule
