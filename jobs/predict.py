"""spark-submit jobs/predict.py ARGUMENTS: the arguments are those of `sparkforest predict`."""

import sys

from sparkforest.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["predict", *sys.argv[1:]]))
