import sys

from modelutils.cli import command

sys.exit(command())
