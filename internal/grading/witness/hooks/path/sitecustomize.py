"""Starts the witness in a Python that has no .pth file for it. Every version of Python must be able to run this."""

import os
import sys

try:
    if sys.version_info >= (3, 6):  # noqa: UP036
        path = os.path.join(os.path.dirname(os.path.dirname(__file__)), "boot.py")
        with open(path, "rb") as source:
            exec(compile(source.read(), "<witness>", "exec"), {"__name__": "paddock_witness", "__file__": path})
except Exception:
    pass

# This is what leave_path in core.py does, for a Python that cannot run that.
here = os.path.dirname(__file__)
entries = os.environ.get("PYTHONPATH", "").split(":")
if here in sys.path:
    at = sys.path.index(here)
    sys.path[at : at + 1] = [os.getcwd()] if here + "/" in entries and len(entries) > 1 else []

# The template's own sitecustomize takes this one's place. If there is none, site expects the ImportError.
this = sys.modules.pop("sitecustomize")  # Python 2 empties a module that nothing refers to.
__import__("sitecustomize")
