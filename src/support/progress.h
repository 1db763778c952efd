#pragma once

#include <mutex>
#include <string>

namespace kiln {

// A line on the terminal for work that takes a while. It is wiped at the end, and never reaches a file or a pipe.
class Progress {
 public:
  Progress(std::string task, size_t total) : task_(std::move(task)), total_(total) {}
  ~Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;

  // Any thread may call it.
  void advance();

 private:
  std::string task_;
  size_t total_;
  size_t done_ = 0;
  bool shown_ = false;
  std::mutex mutex_;
};

}  // namespace kiln
