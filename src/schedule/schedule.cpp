#include <algorithm>

#include "schedule/passes.h"

namespace kiln {

Schedule schedule(const Network& network, const Target& target) {
  Layouts layouts(network);
  Schedule result;
  std::vector<Task> tasks = lower(network, layouts, fuse(network, layouts), result.buffers);
  elide_copies(tasks, result.buffers);
  result.launches = form_launches(std::move(tasks), result.buffers, target.is_cuda() && !network.runs_once);
  result.beside.resize(result.launches.size());
  if (target.has_dependent_launch() && !network.runs_once) form_teams(result);
  return result;
}

}  // namespace kiln
