"""Runs mur-mcp off Linux with a stand-in for sandbox-exec: `mock_mac.py PROGRAM ARGUMENTS`."""

import runpy
import sys
from pathlib import Path

from mur_mcp.sandbox.backends import seatbelt

seatbelt.SANDBOX_EXEC, sys.argv[1] = sys.argv[1], "not-linux"
runpy.run_path(str(Path(__file__).with_name("lesser_host.py")))
