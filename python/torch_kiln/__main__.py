"""`python -m torch_kiln` is the `kiln` command."""

import sys

from torch_kiln.command import main

sys.exit(main())
