"""The same as `torch-ope train`."""

import sys

from torch_ope.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
