"""Online continual learning with the Continual Bias Adaptor.

`__init__.pyi` lists the public names, and docs/api.md describes them. Each is imported on first
use, so that the command line starts without torch, and the learner without Lightning or Hydra.
"""

import time

import lazy_loader

__version__ = "0.1.0"
_imported_at = time.time()

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
