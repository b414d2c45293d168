import sys

from modelutils.cli import main

sys.exit(main())
