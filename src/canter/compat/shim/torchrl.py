"""`torchrl`, as Canter. `canter run` puts this folder first on the path of a script and of all that it starts."""

import sys

from canter.compat import paths

__version__ = "0.15.0"

paths.install("torchrl")
paths.adopt(sys.modules[__name__])
