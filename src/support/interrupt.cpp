#include "support/interrupt.h"

namespace kiln {

void (*check_for_interrupt)() = [] {};

}  // namespace kiln
