#pragma once

#include "schedule/fusion.h"
#include "schedule/schedule.h"

namespace kiln {

// Gives each stored value a buffer and each group a task. Outputs and updates end as copies.
std::vector<Task> lower(const Network& network, Layouts& layouts, const Fusion& fusion, std::vector<Buffer>& buffers);
// Drops the copies whose source can live in their destination, which makes updates happen in place.
void elide_copies(std::vector<Task>& tasks, const std::vector<Buffer>& buffers);
// Moves input checks to the front, and on a GPU gathers independent loops into one launch.
std::vector<std::vector<Task>> form_launches(std::vector<Task> tasks, const std::vector<Buffer>& buffers, bool merge);

// Moves launches that need nothing from each other together, so that they can run side by side.
void form_teams(Schedule& schedule);

}  // namespace kiln
