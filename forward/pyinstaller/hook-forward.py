"""Tells PyInstaller what it cannot learn from our import statements."""

from pkgutil import walk_packages

import forward
from forward.transports.relay.temporary.code import PACKAGES

# Commands, forwarders and transports are imported by name, on first use.
_MODULES = walk_packages(forward.__path__, "forward.")
hiddenimports = [module.name for module in _MODULES if "pyinstaller" not in module.name]
# A temporary relay is sent the source of these.
module_collection_mode = dict.fromkeys(PACKAGES, "pyz+py")
