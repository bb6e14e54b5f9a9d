"""spark-submit jobs/train.py ARGUMENTS: the arguments are those of `sparkforest train`."""

import sys

from sparkforest.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
