"""Record experience, check and convert it, and train policies that outgrow their demonstrations.

`__init__.pyi` lists the public API. Each name is imported on first use, so data work never loads torch.
"""

import lazy_loader

__version__ = "0.3.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
