"""Online continual learning with the Continual Bias Adaptor.

`__init__.pyi` lists the public names, and docs/api.md describes them. Each is imported on first
use, so that the command line starts without torch, and the learner without Lightning or Hydra.
"""

import sys

import lazy_loader

from cba_lightning.loaded_code.loaded_text import ImportWatcher

__version__ = "0.4.0"

sys.meta_path.insert(0, ImportWatcher)

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
