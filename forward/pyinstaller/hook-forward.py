"""Tells PyInstaller what it cannot learn from our import statements."""

from pkgutil import walk_packages

import forward
from forward.transports.relay.temporary.code import PACKAGES

# Commands, forwarders and transports are imported by name, on first use.
_MODULES = walk_packages(forward.__path__, "forward.")
hiddenimports = [module.name for module in _MODULES if "pyinstaller" not in module.name]
# A temporary relay is sent the source of these.
module_collection_mode = dict.fromkeys(PACKAGES, "pyz+py")
# We use this large package only in a child process, which a frozen program cannot start. A program that
# imports it itself still gets it.
excludedimports = ["kubernetes"]
