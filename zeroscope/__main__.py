"""`python -m zeroscope` is the `zeroscope` command."""

import sys

from zeroscope.cli import main

if __name__ == "__main__":
    sys.exit(main())
