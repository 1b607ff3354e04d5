"""The first file that each new interpreter runs: `boot.py MODULE DESCRIPTOR`.

It is run by path and not with `-m`, so that neither the working directory nor this folder is searched for modules.
"""

import os
import sys

if __name__ == "__main__":
    if not sys.flags.safe_path:
        del sys.path[0]
    sys.path.insert(0, os.path.abspath(os.path.join(__file__, *[os.pardir] * 4)))
    __import__("zeroscope")
    del sys.path[0]
    __import__(f"zeroscope.launch.{sys.argv[1]}", fromlist=["main"]).main(int(sys.argv[2]))
