"""The `weftline` command. The program lies in the package, beside the libnccl that it preloads."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    # Python ignores these two, and the command's ranks would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(Path(__file__).parent / "bin/weftline", ["weftline", *sys.argv[1:]])


if __name__ == "__main__":
    main()
