// Lets the program that embeds Kiln stop a long compile, as Python does on Ctrl-C.
#pragma once

namespace kiln {

// Called now and then on the thread that compiles. It stops the compile by throwing. Set it once, before any compile.
extern void (*check_for_interrupt)();

}  // namespace kiln
