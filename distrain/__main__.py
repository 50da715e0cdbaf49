"""`python -m distrain`, which is also what `accelerate launch` and `torchrun` start on each rank."""

import sys

from distrain.cli import main

if __name__ == "__main__":
    sys.exit(main())
