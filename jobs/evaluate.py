"""spark-submit jobs/evaluate.py ARGUMENTS: the arguments are those of `sparkforest evaluate`."""

import sys

from sparkforest.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["evaluate", *sys.argv[1:]]))
