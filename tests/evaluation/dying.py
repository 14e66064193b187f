"""`dying.py SIGNAL N ARGUMENTS` is `jaxref ARGUMENTS`, but sends itself the signal as it counts its N-th window."""

import os
import signal
import sys

from jaxref.cli import main
from jaxref.evaluation.tally import Tally

sent, last, add = signal.Signals[sys.argv.pop(1)], int(sys.argv.pop(1)), Tally.add


def add_or_die(tally, *arguments):
    add(tally, *arguments)
    if tally.windows == last:
        os.kill(os.getpid(), sent)


signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs with it ignored
Tally.add = add_or_die
main()
