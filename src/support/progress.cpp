#include "support/progress.h"

#include <unistd.h>

#include <cstdio>

#include "support/text.h"

namespace kiln {

Progress::~Progress() {
  if (shown_) std::fputs("\r\033[K", stderr);
}

void Progress::advance() {
  const std::scoped_lock lock(mutex_);
  shown_ = isatty(STDERR_FILENO) != 0;
  if (shown_) std::fputs(text("\rKiln: {}, {} of {}", task_, ++done_, total_).c_str(), stderr);
}

}  // namespace kiln
