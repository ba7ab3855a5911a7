"""`python -m simulator ARGUMENTS` runs the `truestep` command on the simulated GPU."""

import sys

import simulator

if obstacle := simulator.start():
    sys.exit(obstacle)

from truestep.cli.main import main

sys.exit(main())
