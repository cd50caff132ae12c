"""`python -m support.simulated_card ARGUMENTS` is `python ARGUMENTS` with the cards."""

import os
import sys

from support.simulated_card import environment

os.execve(sys.executable, [sys.executable, *sys.argv[1:]], environment())
