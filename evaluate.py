"""The same as `torch-ope evaluate`."""

import sys

from torch_ope.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["evaluate", *sys.argv[1:]]))
