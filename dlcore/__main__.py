"""`python -m dlcore` is the `dlcore` command."""

import sys

from dlcore.cli import main

sys.exit(main())
