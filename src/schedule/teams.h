#pragma once

#include "schedule/schedule.h"

namespace kiln {

// Moves launches that need nothing from each other together, so that they can run side by side. Says of each launch
// whether it joins the team of the one before it.
std::vector<bool> form_teams(Schedule& schedule);

}  // namespace kiln
